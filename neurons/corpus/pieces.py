"""Cuts a document into pieces at places that tokens do not span."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

PIECE_CHARS = 8192
CONTEXT_CHARS = 32
# Places to cut, best first.
# Tokenizers join a space to the word after it, and some join a newline to punctuation before it.
CUTS = [
    re.compile(rf".*{place}", re.DOTALL)
    for place in (r"[^\W_](?= )", r'[^\W_](?=[\n\t,;:!?"()，。、；：！？])', r"\S(?= )", r"\S(?=\s)")
]


class Piece(NamedTuple):
    context: str  # the end of the piece before, if the document has one
    text: str
    last: bool

    @property
    def first(self) -> bool:
        return not self.context


def cut(parts: Iterable[str]) -> Iterator[Piece]:
    """The pieces depend on the text alone, and not on the parts that it comes in."""
    context = held = ""
    for part in parts:
        held += part
        start = 0
        while len(held) - start > PIECE_CHARS:
            end = _end(held, start)
            yield Piece(context, held[start:end], last=False)
            context = held[end - CONTEXT_CHARS : end]
            start = end
        held = held[start:]
    yield Piece(context, held, last=True)


def _end(text: str, start: int) -> int:
    for place in CUTS:
        if match := place.match(text, start + CONTEXT_CHARS, start + PIECE_CHARS + 1):
            return match.end()
    return start + PIECE_CHARS
