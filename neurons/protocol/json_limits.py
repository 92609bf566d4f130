"""Limits on the shape of JSON text, checked before a parser spends time and memory on it."""

import json

import numpy as np

MAX_DEPTH = 32
MAX_DIGITS = 100  # in a row; Python's time for an integer grows with the square of its length
CHUNK_BYTES = 2**20

QUOTE, OPEN, CLOSE, COMMA, LONG = b'"[],#'
_KINDS = {**dict.fromkeys(b"0123456789", ord("0")), **dict(zip(b'"[]{},', b'"[][],', strict=True))}
_MARKS = bytes(_KINDS.get(byte, ord(".")) for byte in range(256))


def excess(data: bytes, max_values: int, max_containers: int) -> str | None:
    """The limit that the text is past, if any. Whether it is JSON at all is for the parser to say."""
    marks, quoted, depth, values, containers = _marks(data), False, 0, 0, 0
    if len(marks) <= min(max_values, max_containers) and marks.count(OPEN) <= MAX_DEPTH and LONG not in marks:
        return None  # most documents are too small to pass a limit
    for start in range(0, len(marks), CHUNK_BYTES):
        chunk = np.frombuffer(marks, np.uint8)[start : start + CHUNK_BYTES]
        inside = np.logical_xor.accumulate(chunk == QUOTE) ^ quoted
        bare, quoted = chunk[~inside], bool(inside[-1])
        opens = bare == OPEN
        steps = opens.view(np.int8) - (bare == CLOSE)
        if depth + int(steps.cumsum(dtype=np.int32).max(initial=0)) > MAX_DEPTH:
            return f"it is nested more than {MAX_DEPTH} deep"
        if LONG in bare:
            return f"a number has more than {MAX_DIGITS} digits"
        depth += int(steps.sum())
        if (containers := containers + int(np.count_nonzero(opens))) > max_containers:
            return f"it has more than {max_containers} lists and objects"
        if (values := values + int(np.count_nonzero(opens | (bare == COMMA)))) > max_values:
            return f"it has more than {max_values} values"
    return None


def _marks(data: bytes) -> bytes:
    """Its quotes, brackets and commas, and a mark for each long run of digits."""
    # `json` reads UTF-16 and UTF-32 too, in which any byte may look like a quote.
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        data = data.decode(encoding, "replace").encode()
    if b"\\" in data:
        data = data.replace(b"\\\\", b"..").replace(b'\\"', b"..")
    return data.translate(_MARKS).replace(b"0" * (MAX_DIGITS + 1), b"#").translate(None, b"0.")
