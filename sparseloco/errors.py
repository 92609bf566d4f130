"""The errors for bad input. Each is raised before anything has changed."""


class PayloadError(ValueError):
    """The bytes are not a valid payload for this layout."""


class NonFiniteError(ValueError):
    """A delta holds NaN, infinity or a value that would overflow."""
