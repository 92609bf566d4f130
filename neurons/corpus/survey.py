"""A first reading, before anything is written. It meets bad input early, and samples the text."""

import heapq
from dataclasses import dataclass

from gauntlet import draws
from neurons.corpus.inputs import Show
from neurons.corpus.notes import Note, Noted, Remark, noted
from neurons.corpus.reader import Cursor, Reader

PIECE_COST = 64  # about what holding a piece takes beyond its characters, so that short ones are bounded too


@dataclass(frozen=True)
class Survey:
    characters: int
    sample: list[str]
    notes: dict[Note, Noted]


def survey(reader: Reader, sample_chars: int, limit_chars: int | None, show: Show) -> Survey:
    """Each piece draws a lot and the highest stay, so every part of the corpus has the same chance."""
    kept: list[tuple[int, str]] = []
    notes: dict[Note, Noted] = {}
    characters, pieces, room = 0, 0, sample_chars
    for _, event in reader.events(Cursor(0, 0)):
        if isinstance(event, Remark):
            notes = noted(notes, [event])
            continue
        characters, pieces = characters + len(event.text), pieces + 1
        show("Checking the inputs", characters, None)
        if sample_chars:
            heapq.heappush(kept, (draws.number("tokenizer sample", pieces), event.text))
            room -= len(event.text) + PIECE_COST
            while room < 0:
                room += len(heapq.heappop(kept)[1]) + PIECE_COST
        if limit_chars is not None and characters >= limit_chars:
            break
    return Survey(characters, [text for _, text in kept], notes)
