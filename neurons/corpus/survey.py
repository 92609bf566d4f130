"""A first reading of a corpus, before anything is written. It finds bad input early, and samples the text."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass

from gauntlet import draws
from neurons.corpus.inputs import Show
from neurons.corpus.notes import NoteCount, Remark, add_remarks
from neurons.corpus.reader import Event

PIECE_COST = 64  # about what holding a piece takes beyond its characters, so that short ones are bounded too


@dataclass(frozen=True)
class Survey:
    characters: int
    sample: list[str]
    notes: dict[str, NoteCount]


def survey(events: Iterable[Event], sample_chars: int, limit_chars: int | None, show: Show) -> Survey:
    """Each piece gets a random number and the highest are kept, so the sample is even over the corpus."""
    kept: list[tuple[int, str]] = []
    notes: dict[str, NoteCount] = {}
    characters = pieces = 0
    room = sample_chars
    for event in events:
        if isinstance(event, Remark):
            notes = add_remarks(notes, [event])
            continue
        characters += len(event.text)
        pieces += 1
        show("Checking the inputs", characters, None)
        if sample_chars:
            heapq.heappush(kept, (draws.number("tokenizer sample", pieces), event.text))
            room -= len(event.text) + PIECE_COST
            while room < 0:
                room += len(heapq.heappop(kept)[1]) + PIECE_COST
        if limit_chars is not None and characters >= limit_chars:
            break
    return Survey(characters, [text for _, text in kept], notes)
