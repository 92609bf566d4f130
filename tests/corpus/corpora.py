"""Text to prepare, and ways to look at the result."""

import json
import random
from collections import Counter
from itertools import accumulate

import numpy as np

from neurons.corpus.inputs import Inputs
from neurons.corpus.notes import Remark
from neurons.corpus.prepared import Prepared
from neurons.corpus.reader import CorpusReader, Cursor
from neurons.corpus.shards import HASH_BYTES, HEADER

_letters = random.Random(0)
WORDS = ["".join(_letters.choices("etaoinshré", k=_letters.randint(1, 8))) for _ in range(500)]
WEIGHTS = list(accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))


def prose(words, seed=0):
    draw = random.Random(seed)
    gaps = draw.choices([" "] * 12 + [", ", ".\n", "\n\n  ", "'s ", "  ", " 123456 "], k=words)
    return "".join(map(str.__add__, draw.choices(WORDS, cum_weights=WEIGHTS, k=words), gaps))


def lines(texts, **options):
    return "".join(json.dumps({"id": i, "text": text}, **options) + "\n" for i, text in enumerate(texts))


def read(path, encoding=None):
    """The documents in a file or folder, and the count of each kind of remark."""
    inputs = Inputs.find([path])
    documents, remarks = [], Counter(remark.note for remark in inputs.skipped)
    for _, event in CorpusReader(encoding=encoding).events(inputs.files, Cursor(0, 0)):
        if isinstance(event, Remark):
            remarks[event.note] += event.times
        elif event.context:
            documents[-1] += event.text
        else:
            documents.append(event.text)
    return documents, remarks


def rows(folder):
    """The training rows and the held-out ones."""
    prepared = Prepared.open(folder)

    def of(spec):
        data = prepared.shards[spec.digest]
        _, _, width, length, count = HEADER.unpack_from(data)
        tokens = np.frombuffer(data, f"<u{width}", offset=HEADER.size + HASH_BYTES * count)
        return list(map(tuple, tokens.reshape(count, length).tolist()))

    return [row for spec in prepared.index.shards for row in of(spec)], of(prepared.index.held_out)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
