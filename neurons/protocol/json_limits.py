"""Limits on the shape of JSON text, checked before a parser spends time and memory on it."""

import numpy as np

MAX_DEPTH = 32
MAX_DIGITS = 100  # in a row; Python's time for an integer grows with the square of its length
CHUNK_BYTES = 2**20

# The text is first reduced to these marks. LONG stands for a run of more than MAX_DIGITS digits.
QUOTE, OPEN, CLOSE, COMMA, LONG = b'"[],#'
_MARK_OF = dict(zip(b'"[]{},0123456789', b'"[][],0000000000', strict=True))
_TO_MARKS = bytes(_MARK_OF.get(byte, ord(".")) for byte in range(256))


def excess(data: bytes, max_values: int, max_containers: int) -> str | None:
    """The limit that this UTF-8 text is past, if any. Whether it is JSON at all is for the parser to say."""
    marks = _marks(data)
    if len(marks) <= min(max_values, max_containers) and marks.count(OPEN) <= MAX_DEPTH and LONG not in marks:
        return None  # Most documents are too small to pass a limit.
    depth = values = containers = 0
    starts_in_string = False
    for start in range(0, len(marks), CHUNK_BYTES):
        chunk = np.frombuffer(marks, np.uint8)[start : start + CHUNK_BYTES]
        in_string = np.logical_xor.accumulate(chunk == QUOTE) ^ starts_in_string
        starts_in_string = bool(in_string[-1])
        bare = chunk[~in_string]
        opens = bare == OPEN
        steps = opens.view(np.int8) - (bare == CLOSE)
        if depth + int(steps.cumsum(dtype=np.int32).max(initial=0)) > MAX_DEPTH:
            return f"it is nested more than {MAX_DEPTH} deep"
        if LONG in bare:
            return f"a number has more than {MAX_DIGITS} digits"
        depth += int(steps.sum())
        containers += int(np.count_nonzero(opens))
        values += int(np.count_nonzero(opens | (bare == COMMA)))
        if containers > max_containers:
            return f"it has more than {max_containers} lists and objects"
        if values > max_values:
            return f"it has more than {max_values} values"
    return None


def _marks(data: bytes) -> bytes:
    """Its quotes, brackets and commas, and a mark for each long run of digits."""
    if b"\\" in data:  # An escaped quote does not end a string.
        data = data.replace(b"\\\\", b"..").replace(b'\\"', b"..")
    return data.translate(_TO_MARKS).replace(b"0" * (MAX_DIGITS + 1), b"#").translate(None, b"0.")
