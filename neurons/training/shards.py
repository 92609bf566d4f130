"""Tokenized data: a header, a table with a hash of each sequence, and the sequences.

A shard's digest covers the header and the table. So a node reads single sequences by range, and still
checks each against the signed manifest.
"""

import hashlib
import struct
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gauntlet import draws
from neurons.common import threads
from neurons.protocol.documents import FormatError, NewerFormat, sha256
from neurons.protocol.manifest import DataSpec, ShardSpec
from neurons.protocol.paths import RunPaths
from neurons.storage import Store
from neurons.storage.fetch import NotFound, fetch

MAGIC = b"GSHD"
VERSION = 1
HEADER = struct.Struct("<4sHHII")  # magic, version, bytes a token, tokens a sequence, sequences
HASH_BYTES = 16
SPLIT_SEQUENCES = 16_384
MAX_SEQUENCES = 2**24  # the most that `data prepare` puts into a shard; its table is read whole
READ_TIMEOUT_S = 60.0
TRIES = 6  # a window reads hundreds of sequences, and is lost with any one of them
CACHED_TABLE_BYTES = 2**30
CACHED_SEQUENCES = 4096

Tokens = NDArray[np.integer]
Result = TypeVar("Result")


def _hash(row: bytes) -> bytes:
    return hashlib.sha256(row).digest()[:HASH_BYTES]


def encode(tokens_NT: Tokens) -> tuple[ShardSpec, bytes]:
    width = 2 if tokens_NT.max() < 2**16 else 4
    rows = [row.tobytes() for row in tokens_NT.astype(f"<u{width}")]
    front = HEADER.pack(MAGIC, VERSION, width, tokens_NT.shape[1], len(rows)) + b"".join(map(_hash, rows))
    return ShardSpec(digest=sha256(front), sequences=len(rows)), front + b"".join(rows)


def split(
    tokens_NT: Tokens, held_out: int, seed: int
) -> tuple[tuple[ShardSpec, ...], ShardSpec, dict[str, bytes]]:
    """A corpus that fits in memory: its training shards, its held-out one, and all their bytes by digest."""
    held = draws.sample(range(len(tokens_NT)), held_out, str(seed), "held out")
    train = np.delete(tokens_NT, held, axis=0)
    parts = [
        *(train[i : i + SPLIT_SEQUENCES] for i in range(0, len(train), SPLIT_SEQUENCES)),
        tokens_NT[held],
    ]
    encoded = [encode(part) for part in parts]
    *training, last = (spec for spec, _ in encoded)
    return tuple(training), last, {spec.digest: data for spec, data in encoded}


@dataclass(frozen=True)
class Table:
    front: bytes
    token_bytes: int
    row_bytes: int

    @classmethod
    def decode(cls, front: bytes, spec: ShardSpec, sequence_length: int) -> "Table":
        if sha256(front) != spec.digest or len(front) < HEADER.size:
            raise FormatError("the shard is not the one that the manifest names")
        magic, version, width, length, count = HEADER.unpack_from(front)
        if magic != MAGIC or version != VERSION:
            fault = NewerFormat if magic == MAGIC and version > VERSION else FormatError
            raise fault(f"it is not a shard of format {VERSION}, which this release reads")
        if width not in (2, 4) or (length, count) != (sequence_length, spec.sequences):
            raise FormatError("the shard's sizes are not those in the manifest")
        if len(front) != HEADER.size + HASH_BYTES * count:
            raise FormatError("the shard's table does not have a hash for each sequence")
        return cls(front, width, width * length)

    def tokens(self, row: int, data: bytes) -> Tokens:
        start = HEADER.size + row * HASH_BYTES
        if len(data) != self.row_bytes or _hash(data) != self.front[start : start + HASH_BYTES]:
            raise FormatError(f"sequence {row} of the shard is damaged")
        return np.frombuffer(data, f"<u{self.token_bytes}")


class Dataset:
    """A run's sequences, numbered across its shards, and read from the owner's bucket as they are needed."""

    def __init__(self, spec: DataSpec, store: Store, address: str, paths: RunPaths) -> None:
        self.spec, self.store, self.address, self.paths = spec, store, address, paths
        self._shards = spec.shards + (spec.final.shards if spec.final else ())
        self._firsts = [0, *accumulate(shard.sequences for shard in self._shards)]
        largest = HASH_BYTES * max(shard.sequences for shard in self._shards)
        self._table = lru_cache(max(CACHED_TABLE_BYTES // largest, 1))(self._read_table)
        self._row = lru_cache(CACHED_SEQUENCES)(self._read_row)
        self.in_background: Callable[[Callable[[], Tensor]], Future[Tensor]] = threads.in_background

    def batch(self, sequences: Sequence[int]) -> Tensor:
        shards = [bisect_right(self._firsts, sequence) - 1 for sequence in sequences]
        return self._stack(
            [(self._shards[i], s - self._firsts[i]) for i, s in zip(shards, sequences, strict=True)]
        )

    def batches(self, groups: Iterable[Sequence[int]]) -> Iterator[Tensor]:
        """Each is read while the one before it is in use."""
        ahead = None
        for group in groups:
            ready = ahead.result() if ahead else None
            ahead = self.in_background(partial(self.batch, group))
            if ready is not None:
                yield ready
        if ahead:
            yield ahead.result()

    def held_out(self) -> Tensor:
        return self._whole(self.spec.held_out)

    def final_held_out(self) -> Tensor:
        if self.spec.final is None:
            raise ValueError("the run has no final data")
        return self._whole(self.spec.final.held_out)

    def _whole(self, shard: ShardSpec) -> Tensor:
        self._table(shard)  # first, so that rows are listed only if they exist
        return self._stack([(shard, row) for row in range(shard.sequences)])

    def _stack(self, rows: list[tuple[ShardSpec, int]]) -> Tensor:
        self.store.map(self._table, list(dict.fromkeys(shard for shard, _ in rows)))  # each table just once
        return torch.from_numpy(np.stack(self.store.map(lambda row: self._row(*row), rows), dtype=np.int64))

    def _read_table(self, shard: ShardSpec) -> Table:
        if shard.sequences > MAX_SEQUENCES:
            raise NotFound(f"a shard has at most {MAX_SEQUENCES} sequences, not {shard.sequences}")
        size = HEADER.size + HASH_BYTES * shard.sequences
        return self._read(shard, 0, size, lambda data: Table.decode(data, shard, self.spec.sequence_length))

    def _read_row(self, shard: ShardSpec, row: int) -> Tokens:
        table = self._table(shard)
        start = len(table.front) + row * table.row_bytes
        return self._read(shard, start, table.row_bytes, lambda data: table.tokens(row, data))

    def _read(self, shard: ShardSpec, start: int, size: int, parse: Callable[[bytes], Result]) -> Result:
        tries = [(self.address, self.paths.shard(shard.digest))] * TRIES
        return fetch(self.store, tries, parse, start=start, limit=size, timeout_s=READ_TIMEOUT_S)
