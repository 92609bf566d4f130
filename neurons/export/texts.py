"""A user's own text, tokenized and cut as the run's data is."""

from pathlib import Path

import torch
from torch import Tensor

from neurons.common.errors import UserError
from neurons.corpus.encoder import Encoder
from neurons.corpus.pieces import cut
from neurons.corpus.text import Corpus, read_corpus
from neurons.export.vocabulary import Vocabulary

LIMIT_CHARS = 2_000_000


def read(path: Path) -> Corpus:
    return read_corpus(path, LIMIT_CHARS)


def batches(corpus: Corpus, vocabulary: Vocabulary, length: int) -> list[Tensor]:
    """The documents end to end in rows of `length` tokens, and then what is left as a shorter row."""
    if (end := vocabulary.id("eos")) is None:
        raise UserError("--data needs a token that ends a text, and the run names none")
    encoder = Encoder(vocabulary.file, end)
    pieces = [piece for text in corpus.texts for piece in cut([text])]
    tokens = torch.tensor([token for ids in encoder.encode(pieces) for token in ids])
    whole = len(tokens) // length * length
    parts = tokens[:whole].view(-1, length), tokens[whole:][None]
    if not (found := [part_BT for part_BT in parts if part_BT[:, 1:].numel()]):
        raise UserError(f"the run's tokenizer finds no tokens in {corpus.name}")
    return found
