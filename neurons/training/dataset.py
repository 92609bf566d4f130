"""A run's sequences, read from the owner's bucket as they are needed."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import Self

import numpy as np
import torch
from torch import Tensor

from neurons.common.background import Background
from neurons.common.threads import Result
from neurons.corpus.shards import HASH_BYTES, HEADER, MAX_SEQUENCES, Table, Tokens
from neurons.protocol.manifest import DataSpec, ShardSpec
from neurons.protocol.paths import RunPaths
from neurons.protocol.run import Run
from neurons.storage import Store
from neurons.storage.fetch import NotFound, fetch

READ_TIMEOUT_S = 60.0
TRIES = 6  # a window reads hundreds of sequences, and is lost with any one of them
CACHED_TABLE_BYTES = 2**30
CACHED_SEQUENCES = 4096


class Dataset:
    """Sequences are numbered across the shards."""

    def __init__(self, spec: DataSpec, store: Store, address: str, paths: RunPaths) -> None:
        self.spec = spec
        self.store = store
        self.address = address
        self.paths = paths
        self._shards = spec.shards + (spec.final.shards if spec.final else ())
        self._firsts = [0, *accumulate(shard.sequences for shard in self._shards)]
        largest = HASH_BYTES * max(shard.sequences for shard in self._shards)
        self._table = lru_cache(max(CACHED_TABLE_BYTES // largest, 1))(self._read_table)
        self._row = lru_cache(CACHED_SEQUENCES)(self._read_row)

    @classmethod
    def of(cls, run: Run, store: Store) -> Self:
        return cls(run.manifest.data, store, run.address, run.paths)

    def batch(self, sequences: Sequence[int]) -> Tensor:
        shards = [bisect_right(self._firsts, sequence) - 1 for sequence in sequences]
        return self._stack(
            [(self._shards[i], s - self._firsts[i]) for i, s in zip(shards, sequences, strict=True)]
        )

    def batches(self, groups: Iterable[Sequence[int]], background: Background) -> Iterator[Tensor]:
        """Each is read while the one before it is in use."""
        ahead = None
        for group in groups:
            ready = background.wait(ahead) if ahead else None
            ahead = background.submit(partial(self.batch, group))
            if ready is not None:
                yield ready
        if ahead:
            yield background.wait(ahead)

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
        place = self.address, self.paths.shard(shard.digest)
        return fetch(
            self.store, [place], parse, start=start, limit=size, timeout_s=READ_TIMEOUT_S, tries=TRIES
        )
