"""A folder that `gauntlet data prepare` has finished: an index, a tokenizer and shards."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self, TypeVar

from pydantic import Field, model_validator

from gauntlet.schema import Count, Digest
from neurons.common.errors import FormatError, NewerFormat, UserError
from neurons.corpus.shards import HASH_BYTES, HEADER, Table
from neurons.protocol.documents import Document, sha256
from neurons.protocol.manifest import ShardSpec, Whole

INDEX = "data.json"
PROGRESS = "progress.json"
TOKENIZER = "tokenizer.json"
SHARDS = "shards"

Result = TypeVar("Result")


class Index(Document):
    """The content of data.json. It is written last, so a folder that has it is complete."""

    KIND = "data"
    MAX_BYTES = 64 * 2**20

    tokenizer: Digest
    vocabulary: Whole  # the largest id + 1
    end_of_text: Count
    sequence_length: Annotated[int, Field(ge=2, le=2**24)]
    shards: Annotated[tuple[ShardSpec, ...], Field(min_length=1)]
    held_out: ShardSpec

    @property
    def sequences(self) -> int:
        """How many sequences are for training."""
        return sum(shard.sequences for shard in self.shards)

    @model_validator(mode="after")
    def _knows_its_end_of_text(self) -> Self:
        if self.end_of_text >= self.vocabulary:
            raise ValueError("the end-of-text token is outside the vocabulary")
        return self


@dataclass(frozen=True)
class Prepared:
    index: Index
    tokenizer: bytes
    shards: Mapping[str, bytes]  # by digest, the held-out one included

    @classmethod
    def open(cls, folder: Path) -> "Prepared":
        """Raises UserError, as does reading a damaged shard later."""
        try:
            _require_index(folder)
            index = read_file(folder / INDEX, Index.decode)
            shards = Shards(folder, index)
            shards.require_files()
        except OSError as error:
            raise UserError(f"cannot read {error.filename or folder}: {error.strerror}") from error
        return cls(index, read_tokenizer(folder, index.tokenizer), shards)


class Shards(Mapping[str, bytes]):
    """A folder's shards by digest. Each is read and verified when it is looked up."""

    def __init__(self, folder: Path, index: Index) -> None:
        self._folder = folder
        self._length = index.sequence_length
        self._specs = {spec.digest: spec for spec in (*index.shards, index.held_out)}

    def require_files(self) -> None:
        """Notice a copy that stopped halfway, before any of it is published."""
        for digest in self:
            if not (path := shard_path(self._folder, digest)).is_file():
                raise _unusable(path, "it is missing")

    def __getitem__(self, digest: str) -> bytes:
        spec = self._specs[digest]
        return read_file(shard_path(self._folder, digest), lambda data: _checked(data, spec, self._length))

    def __contains__(self, digest: object) -> bool:
        return digest in self._specs

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)


def shard_path(folder: Path, digest: str) -> Path:
    return folder / SHARDS / f"{digest}.shard"


def read_tokenizer(folder: Path, digest: str) -> bytes:
    def check(data: bytes) -> bytes:
        if sha256(data) != digest:
            raise FormatError("it is not the tokenizer that the shards were made with")
        return data

    return read_file(folder / TOKENIZER, check)


def read_file(path: Path, parse: Callable[[bytes], Result]) -> Result:
    try:
        return parse(path.read_bytes())
    except FileNotFoundError as error:
        raise _unusable(path, "it is missing") from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except FormatError as error:
        raise _unusable(path, str(error), newer=isinstance(error, NewerFormat)) from error


def _require_index(folder: Path) -> None:
    if (folder / INDEX).exists():
        return
    if (folder / PROGRESS).exists():
        raise UserError(f"{folder} is unfinished; run the same `gauntlet data prepare` again to finish it")
    problem = f"has no {INDEX}" if folder.exists() else "does not exist"
    raise UserError(f"{folder} {problem}; give the --out folder of `gauntlet data prepare`")


def _checked(data: bytes, spec: ShardSpec, sequence_length: int) -> bytes:
    first = HEADER.size + HASH_BYTES * spec.sequences
    if sha256(data[:first]) != spec.digest:
        raise FormatError("it is not the shard that its name says")
    table = Table.decode(data[:first], spec, sequence_length)
    if len(data) != first + spec.sequences * table.row_bytes:
        raise FormatError("the shard is cut off or too long")
    for row, start in enumerate(range(first, len(data), table.row_bytes)):
        table.tokens(row, data[start : start + table.row_bytes])
    return data


def _unusable(path: Path, reason: str, newer: bool = False) -> UserError:
    remedy = "upgrade Gauntlet" if newer else "restore it from a copy"
    return UserError(f"cannot use {path}: {reason}; {remedy}, or prepare the data again in a new folder")
