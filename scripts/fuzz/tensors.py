"""Checkpoints, shards and a miner's state, with their digests made again after they are changed."""

import json
import struct
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch

import sparseloco
from neurons.checkpoint import checkpoint_files
from neurons.common.errors import FormatError
from neurons.common.threads import Item, Result
from neurons.corpus import shards
from neurons.protocol.documents import read_signed, sha256
from neurons.protocol.manifest import DataSpec, Manifest, ShardSpec
from neurons.protocol.paths import RunPaths
from neurons.storage import ReadOnly
from neurons.storage.fetch import NotFound
from neurons.training import saved_state
from neurons.training.dataset import Dataset
from neurons.training.master_params import MasterParams
from neurons.training.rounded_state import StateCodec
from neurons.training.trainer import Trainer

from .mutations import EDGES, changed, havoc, near, spelled
from .target import GOLDEN, Use, require

PATHS = RunPaths("0123456789abcdef")
LENGTH = struct.Struct("<Q")
BITS = {"BOOL": 8, "U8": 8, "F8_E4M3": 8, "F8_E8M0": 8, "F4": 4, "F6_E2M3": 6, "BF16": 16, "F16": 16}
BITS |= {"U16": 16, "I32": 32, "U32": 32, "F32": 32, "F64": 64, "I64": 64, "C64": 64}
BYTES_A_BYTE, FIXED_BYTES = 200, 2**19


@dataclass
class MemoryBucket(ReadOnly):
    """A bucket in memory."""

    objects: dict[str, bytes] = field(default_factory=dict)
    address: str = "memory"

    def write(self, key: str, data: bytes) -> None:
        self.objects[key] = data

    def read(self, address: str, key: str, *, limit: int, timeout_s: float, start: int = 0) -> bytes | None:
        require(limit <= 2**29, "a read has no useful cap")
        return self.objects[key][start : start + limit] if key in self.objects else None

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return [work(item) for item in items]

    def allowance(self) -> int:
        return FIXED_BYTES + BYTES_A_BYTE * sum(map(len, self.objects.values()))


def safetensors_file(rng: Random, data: bytes) -> bytes:
    """Most changes keep the offsets in step with the shapes, or the library would refuse them all."""
    end = LENGTH.size + LENGTH.unpack_from(data)[0]
    header, values = json.loads(data[LENGTH.size : end]), data[end:]
    name = rng.choice(sorted(header.keys() - {"__metadata__"}))
    tensor = header[name]
    first, last = tensor["data_offsets"]
    match rng.randrange(9):
        case 0:
            return havoc(rng, data)
        case 1:
            header = changed(rng, header)
        case 2:
            tensor["dtype"] = rng.choice(list(BITS))
            if BITS[tensor["dtype"]] != 32:
                tensor["shape"] = [8 * (last - first) // BITS[tensor["dtype"]]]
        case 3:
            tensor["shape"] = rng.choice([tensor["shape"][::-1], [1] * rng.choice([1, 70]) + tensor["shape"]])
        case 4:
            shape = rng.choice([[0], [0, rng.choice(EDGES)], [0, rng.choice(EDGES), rng.choice(EDGES)]])
            empty = {"dtype": rng.choice(list(BITS)), "shape": shape, "data_offsets": [0, 0]}
            header |= {f"{name}{number}": empty for number in range(rng.choice([1, 1, 1, 200]))}
        case 5:
            header[rng.choice([*header, "error/", "upload", ""])] = header.pop(name)
        case 6 if "__metadata__" in header:
            label = changed(rng, json.loads(header["__metadata__"][saved_state.LABEL]))
            header["__metadata__"][saved_state.LABEL] = spelled(rng, label).decode("latin-1")
        case _:
            word = rng.choice([rng.randbytes(4), struct.pack("<f", rng.choice([np.nan, np.inf, -1, 3e38]))])
            values = values[:first] + word + values[first + 4 :]
    text = spelled(rng, header)
    return LENGTH.pack(near(rng, len(text), 64) if rng.random() < 0.03 else len(text)) + text + values


class Checkpoints:
    refusal: type[Exception] = NotFound

    def __init__(self, parts: bool) -> None:
        """It changes a part, or else the index."""
        self.parts, self.valid = parts, MemoryBucket()
        self.like = {"a": torch.arange(48.0).view(6, 8), "b": torch.ones(4), "c": torch.tensor(2.0)}
        self.model = sparseloco.model_hash(self.like)
        checkpoint_files.save(self.valid, PATHS, MasterParams(self.like), part_bytes=100)

    def mutate(self, rng: Random) -> MemoryBucket:
        bucket, key = MemoryBucket(dict(self.valid.objects)), PATHS.checkpoint_index(self.model)
        index = json.loads(bucket.objects[key])
        if self.parts:
            number = rng.randrange(len(index["parts"]))
            part = safetensors_file(rng, bucket.objects[PATHS.checkpoint_part(self.model, number)])
            bucket.write(PATHS.checkpoint_part(self.model, number), part)
            index["parts"][number] = {"size": len(part), "digest": sha256(part)}
        bucket.write(key, json.dumps(index).encode() if self.parts else spelled(rng, changed(rng, index)))
        return bucket

    def parse(self, bucket: MemoryBucket) -> Use:
        params = checkpoint_files.read(
            checkpoint_files.Source(bucket, bucket.address), PATHS, self.model, self.like
        )
        return lambda: require(all(torch.equal(params[n], t) for n, t in self.like.items()), "another model")

    def allowance(self, bucket: MemoryBucket) -> int:
        return bucket.allowance()


class Shards:
    refusal: type[Exception] = NotFound

    def mutate(self, rng: Random) -> tuple[MemoryBucket, DataSpec]:
        count, length, top = rng.choice([1, 3, 9]), rng.choice([2, 5]), rng.choice([2**16, 2**32])
        _, data = shards.encode(np.array([[rng.randrange(top) for _ in range(length)] for _ in range(count)]))
        fields: list[Any] = list(shards.HEADER.unpack_from(data))
        if rng.random() < 0.25:  # any tokens, under the right hashes
            size = fields[2] * length
            rows = [rng.choice([rng.randbytes(size), b"\xff" * size]) for _ in range(count)]
            hashes = [bytes.fromhex(sha256(row))[: shards.HASH_BYTES] for row in rows]
            data = b"".join([data[: shards.HEADER.size], *hashes, *rows])
        elif rng.random() < 0.5:
            at = rng.randrange(1, len(fields))
            fields[at] = near(rng, fields[at], 16 if at < 3 else 32)
            data = shards.HEADER.pack(*fields) + data[shards.HEADER.size :]
        else:
            data = havoc(rng, data)
        if rng.random() < 0.7:  # the manifest tells the same lie
            length, count = min(max(fields[3], 2), 2**24), min(max(fields[4], 1), 2**24)
        front = data[: shards.HEADER.size + shards.HASH_BYTES * count]
        shard = ShardSpec(digest=sha256(front if rng.random() < 0.97 else b""), sequences=count)
        spec = DataSpec(tokenizer="0" * 64, sequence_length=length, shards=(shard,), held_out=shard)
        return MemoryBucket({PATHS.shard(shard.digest): data}), spec

    def parse(self, case: tuple[MemoryBucket, DataSpec]) -> Use:
        bucket, spec = case
        dataset = Dataset(spec, bucket, bucket.address, PATHS)
        tokens = dataset.held_out()

        def use() -> None:
            require(tokens.shape == (spec.sequences, spec.sequence_length), "it has another shape")
            require(tokens.min().item() >= 0, "a token is negative")
            require(torch.equal(dataset.batch([spec.sequences - 1]), tokens[-1:]), "a range read differs")

        return use

    def allowance(self, case: tuple[MemoryBucket, DataSpec]) -> int:
        return case[0].allowance()


class MinerStates:
    refusal: type[Exception] = FormatError
    state, run = GOLDEN / "v1", GOLDEN / "v1" / "hardened"

    def __init__(self) -> None:
        self.valid = (self.state / saved_state.STATE).read_bytes()
        self.manifest = read_signed(Manifest, (self.run / "manifest.json").read_bytes()).doc
        self.folder = tempfile.TemporaryDirectory()
        self.parse(self.valid)()  # compile now, outside any case's time and memory

    def mutate(self, rng: Random) -> bytes:
        return safetensors_file(rng, self.valid)

    def model(self, layer: torch.nn.Module) -> torch.nn.Module:
        return layer

    def parse(self, data: bytes) -> Use:
        path, layer = Path(self.folder.name, saved_state.STATE), torch.nn.Linear(3, 2)
        path.unlink(missing_ok=True)  # the last one may still be mapped
        path.write_bytes(data)
        trainer = Trainer(self.model(layer), self.manifest, micro_batch=1)
        try:
            saved_state.load(path, "ab" * 32, "miner", trainer)
        except FormatError:
            require(not any(t.any() for t in trainer.state().values()), "a refused file changed the trainer")
            raise

        def use() -> None:
            layer(torch.ones(3)).sum().backward()
            trainer.optimizer.step()
            list(StateCodec(trainer).round())

        return use

    def allowance(self, data: bytes) -> int:
        return FIXED_BYTES + BYTES_A_BYTE * len(data)


class MuonStates(MinerStates):
    state = run = GOLDEN / "v2" / "options"

    def model(self, layer: torch.nn.Module) -> torch.nn.Module:
        return torch.nn.ModuleList([layer])  # Muon steps only what is in a list of blocks
