"""Cuts tokens into rows, and rows into shards. With each shard it saves all that is needed to go on."""

from pathlib import Path

import numpy as np

from neurons.common.errors import UserError
from neurons.common.files import write_whole
from neurons.corpus import shards
from neurons.corpus.held_out import HeldOut
from neurons.corpus.notes import Remark, add_remarks
from neurons.corpus.pieces import Piece
from neurons.corpus.prepared import PROGRESS, Shards, shard_path
from neurons.corpus.progress import PrepareProgress
from neurons.corpus.reader import Cursor
from neurons.protocol.manifest import ShardSpec

# The progress lists every shard. Beyond this many it is saved less often, or saving would come to dominate.
ALWAYS_SAVED_SHARDS = 1000


class ShardWriter:
    def __init__(self, out: Path, progress: PrepareProgress) -> None:
        self._out = out
        self._saved = progress
        self._settings = progress.settings
        self._type = np.dtype("<u2" if progress.vocabulary <= 2**16 else "<u4")
        self._row_bytes = self._type.itemsize * self._settings.sequence_length
        self._held = HeldOut(self._settings.held_out, self._saved_held_out())
        self._carry = list(progress.carry)  # tokens that are in no row yet
        self._rows = bytearray()  # rows that are in no shard yet
        self._shards = list(progress.shards)
        self._documents = progress.documents
        self._repeats = progress.repeats
        self._notes = progress.notes
        self.cursor = Cursor(*progress.cursor)
        self.characters = progress.characters
        self.tokens = progress.tokens
        self._make_rows()

    @property
    def full(self) -> bool:
        return self.tokens == self._settings.max_tokens

    def note(self, remark: Remark) -> None:
        self._notes = add_remarks(self._notes, [remark])

    def add(self, cursor: Cursor, piece: Piece, ids: list[int]) -> None:
        if self._settings.max_tokens is not None:
            ids = ids[: self._settings.max_tokens - self.tokens]
        self.cursor = cursor
        if piece.first:
            self._documents += 1
        self.characters += len(piece.text)
        self.tokens += len(ids)
        self._carry += ids
        self._make_rows()

    def finish(self) -> PrepareProgress:
        if self._rows:
            self._end_shard()
        if not self._shards:
            raise self._too_small()
        self._save(finished=True)
        return self._saved

    def _make_rows(self) -> None:
        length = self._settings.sequence_length
        while len(self._carry) >= length:
            row = np.array(self._carry[:length], self._type).tobytes()
            del self._carry[:length]
            if row in self._held:
                self._repeats += 1
            else:
                self._rows += self._held.offer(row) or b""
            if len(self._rows) == self._settings.shard_sequences * self._row_bytes:
                self._end_shard()
                if len(self._shards) % (1 + len(self._shards) // ALWAYS_SAVED_SHARDS) == 0:
                    self._save(finished=False)

    def _end_shard(self) -> None:
        self._shards.append(self._write(self._rows))
        self._rows = bytearray()

    def _write(self, rows: bytes | bytearray) -> ShardSpec:
        spec, data = shards.encode(
            np.frombuffer(rows, self._type).reshape(-1, self._settings.sequence_length)
        )
        write_whole(shard_path(self._out, spec.digest), data)
        return spec

    def _save(self, finished: bool) -> None:
        before = self._saved.held_out
        held_out = self._write(b"".join(self._held.rows()))
        self._saved = self._saved.model_copy(
            update={
                "cursor": tuple(self.cursor),
                "carry": tuple(self._carry),
                "shards": tuple(self._shards),
                "held_out": held_out,
                "finished": finished,
                "documents": self._documents,
                "characters": self.characters,
                "tokens": self.tokens,
                "repeats": self._repeats,
                "notes": self._notes,
            }
        )
        write_whole(self._out / PROGRESS, self._saved.encode())
        # All of the earlier rows may have gone to training since, as one shard with the same digest.
        if before and before != held_out and before not in self._shards:
            shard_path(self._out, before.digest).unlink()

    def _saved_held_out(self) -> list[bytes]:
        if (index := self._saved.index()) is None:
            return []
        data = Shards(self._out, index)[index.held_out.digest]
        _, _, width, length, count = shards.HEADER.unpack_from(data)
        tokens = np.frombuffer(data, f"<u{width}", offset=shards.HEADER.size + shards.HASH_BYTES * count)
        return [row.tobytes() for row in tokens.astype(self._type).reshape(count, length)]

    def _too_small(self) -> UserError:
        settings = self._settings
        rows = len(self._held.rows())
        return UserError(
            f"the inputs are too small: their {self.tokens:,} tokens make {rows:,} different "
            f"sequences of {settings.sequence_length:,}, and {settings.held_out:,} are to be held out; "
            "give more text, or lower --sequence-length or --held-out"
        )
