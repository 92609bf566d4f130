"""A corpus that fits in memory, as the demo and `eval` use: its text, a tokenizer for it, and its tokens."""

import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from neurons.common.errors import UserError
from neurons.corpus.inputs import InputFile, Inputs, walk
from neurons.corpus.notes import Note, Remark, add_remarks, describe
from neurons.corpus.reader import CorpusReader

END_OF_TEXT = "<|endoftext|>"
SPAN_CHARS = 4096
# Tests, generated tables and installed packages would make the text differ from one machine to the next.
NOT_LIBRARY = {
    *("site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "turtledemo"),
    *("encodings", "pydoc_data", "ensurepip"),
}


@dataclass(frozen=True)
class Corpus:
    name: str
    texts: list[str]
    skipped: list[Path]  # files that are not text
    cut: bool  # whether there was more than the limit
    decoding: list[str] = field(default_factory=list)  # lines on other encodings, and unreadable characters


def read_corpus(path: Path | None, limit_chars: int) -> Corpus:
    """The first characters of a file or a folder, or else of the source of Python's standard library."""
    try:
        if path is None:
            corpus = _read("the Python standard library", _library_files(), limit_chars)
        else:
            corpus = _read(str(path), Inputs.find([path]).files, limit_chars)
    except OSError as error:
        raise UserError(f"cannot read {error.filename or path}: {error.strerror}") from error
    if not corpus.texts:
        hint = "; binary files, and zip, tar, xz and bzip2 archives, are not read" if corpus.skipped else ""
        raise UserError(f"there is no text in {corpus.name}{hint}")
    return corpus


def _read(name: str, files: Sequence[InputFile], limit_chars: int) -> Corpus:
    reader = CorpusReader(json_by_name=False)
    documents: list[list[str]] = []
    skipped, remarks = [], []
    room = limit_chars
    events = ((file.path, event) for file in files for event in reader.read(file))
    for path, event in events:
        if isinstance(event, Remark):
            if event.note == Note.NOT_TEXT:
                skipped.append(path)
            elif event.names_encoding or event.note == Note.UNREADABLE:
                remarks.append(event)
            continue
        if room > 0:
            if event.first:
                documents.append([])
            documents[-1].append(event.text[:room])
        room -= len(event.text)
        if room < 0:
            break
    texts = ["".join(pieces) for pieces in documents]
    return Corpus(name, texts, skipped, cut=room < 0, decoding=describe(add_remarks({}, remarks)))


def _library_files() -> list[InputFile]:
    """A folder's own modules come before those of its subfolders."""
    root = Path(sysconfig.get_path("stdlib"))
    found = (path for entry in root.iterdir() if entry.name not in NOT_LIBRARY for path in walk(entry))
    modules = [
        path
        for path in found
        if path.suffix == ".py"
        and path.is_file()
        and NOT_LIBRARY.isdisjoint(path.relative_to(root).parts)
        and "sysconfigdata" not in path.name
        and "-" not in path.parent.name
    ]
    modules.sort(key=lambda path: (path.parent.parts, path.name))
    return [InputFile.at(path, path.name) for path in modules]


def train_tokenizer(texts: list[str], vocabulary: int) -> Tokenizer:
    """Byte-level BPE, so that any text can be encoded."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(chain.from_iterable(map(_spans, texts)), trainer)
    return tokenizer


def sequences(texts: list[str], tokenizer: Tokenizer, length: int) -> NDArray[np.int32]:
    """The texts end to end, cut into rows of `length` tokens."""
    ids: list[int] = []
    for text in texts:
        for span in tokenizer.encode_batch_fast(_spans(text)):
            ids += span.ids
        ids += tokenizer.encode(END_OF_TEXT).ids
    return np.array(ids[: len(ids) // length * length], np.int32).reshape(-1, length)


def _spans(text: str) -> list[str]:
    """Short spans let the tokenizer use all its threads, and bound its quadratic time for one long word."""
    return [text[start : start + SPAN_CHARS] for start in range(0, len(text), SPAN_CHARS)]
