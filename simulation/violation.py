"""What a check raises."""


class Violation(BaseException):
    """It passes through the nodes' handlers, since some checks are made within their calls."""
