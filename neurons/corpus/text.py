"""From text files, as people save them, to a tokenizer and token sequences."""

import codecs
import os
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from neurons.common.errors import UserError
from neurons.corpus import jsonl

END_OF_TEXT = "<|endoftext|>"
FIELD = "text"
MARKS = [  # UTF-32 first: its little-endian mark starts with that of UTF-16
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
]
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
    cut: bool  # there was more than the limit


def read_corpus(path: Path | None, limit_chars: int) -> Corpus:
    """A text file, a folder of them, or else the source of Python's standard library."""
    texts, skipped, room, cut = [], [], limit_chars, False
    try:
        for file in _library_files() if path is None else _files(path):
            with file.open("rb") as stream:
                content = decode(stream.read(8 * room + 8))  # enough for CRLF in UTF-32
                whole = not stream.read(1)
            if content is None:
                skipped.append(file)
                continue
            for text in filter(str.strip, _documents(content, file, whole)):
                texts.append(text[:room])
                if (room := room - len(text)) <= 0:
                    break
            cut |= room < 0 or not whole
            if room <= 0:
                break
    except OSError as error:
        raise UserError(f"cannot read {error.filename or path}: {error.strerror}") from error
    name = "the Python standard library" if path is None else str(path)
    if not texts:
        hint = "; binary and compressed files, and UTF-16 without a byte order mark, are not read" * bool(
            skipped
        )
        raise UserError(f"there is no text in {name}{hint}")
    return Corpus(name, texts, skipped, cut)


def _documents(content: str, file: Path, whole: bool) -> Iterator[str]:
    """Of JSON Lines only the text, or the model would learn the braces and the escapes."""
    lines = content if whole else content.rpartition("\n")[0]
    if file.suffix.lower() in jsonl.SUFFIXES and jsonl.starts_like(lines, FIELD):
        for _, parts in jsonl.documents([lines], file, FIELD):
            yield jsonl.without_surrogates("".join(parts))
    else:
        yield content


def decode(data: bytes) -> str | None:
    """Text with plain newlines, or None for bytes that are not text."""
    for mark, encoding in MARKS:
        if data.startswith(mark):
            text = data.removeprefix(mark).decode(encoding, errors="replace")
            break
    else:
        text, _ = decode_unmarked(data)
    return None if is_binary(text) else plain_newlines(text)


def decode_unmarked(data: bytes) -> tuple[str, str]:
    """The text of bytes without a byte order mark, and the encoding that they were taken for."""
    text = data.decode("utf-8", errors="replace")
    # A few bad bytes are damage to UTF-8. If there is little else beyond ASCII, it is Windows or Latin-1.
    if 2 * text.count("\ufffd") > len(text) - len(text.encode("ascii", errors="ignore")):
        return data.decode("cp1252", errors="replace"), "cp1252"
    return text, "utf-8"


def is_binary(text: str) -> bool:
    start = text[:8192]
    return 100 * sum(c < " " and c not in "\t\n\v\f\r\x1b" for c in start) > len(start)


def plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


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
    tokenizer.train_from_iterator(chain.from_iterable(map(_pieces, texts)), trainer)
    return tokenizer


def sequences(texts: list[str], tokenizer: Tokenizer, length: int) -> NDArray[np.int32]:
    """The texts end to end, cut into rows of `length` tokens."""
    ids: list[int] = []
    for text in texts:
        for piece in tokenizer.encode_batch_fast(_pieces(text)):
            ids += piece.ids
        ids += tokenizer.encode(END_OF_TEXT).ids
    return np.array(ids[: len(ids) // length * length], np.int32).reshape(-1, length)


def _pieces(text: str, size: int = 4096) -> list[str]:
    """The tokenizer's threads share out pieces, and its time for one unbroken word is quadratic."""
    return [text[start : start + size] for start in range(0, len(text), size)]


def _files(path: Path) -> Iterator[Path]:
    if not path.exists():
        raise UserError(f"{path} does not exist; give a text file or a folder of them")
    yield from _walk(path, skip=set()) if path.is_dir() else [path]


def _library_files() -> Iterator[Path]:
    files = _walk(Path(sysconfig.get_path("stdlib")), NOT_LIBRARY)
    return (
        f for f in files if f.suffix == ".py" and "sysconfigdata" not in f.name and "-" not in f.parent.name
    )


def _walk(root: Path, skip: set[str]) -> Iterator[Path]:
    """In the order of their names, without hidden files and folders."""

    def fail(error: OSError) -> None:
        raise error

    for folder, folders, names in os.walk(root, onerror=fail):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in skip)
        files = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from (file for file in files if file.is_file())
