"""Checkpoints: safetensors parts, and an index that is written last and so makes them whole.

A checkpoint lies under its model's hash, which the manifest or a step vouches for. It needs no signature.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import numpy as np
import safetensors
import safetensors.torch
import torch
from pydantic import Field

from gauntlet.schema import Count, Digest, Frozen
from neurons.common.background import THREADS, Background
from neurons.common.errors import FormatError
from neurons.protocol.documents import Document, sha256
from neurons.protocol.paths import RunPaths
from neurons.storage import Store
from neurons.storage.fetch import NotFound, fetch
from neurons.training.master_params import MasterParams
from neurons.training.model import Params
from sparseloco.layout import Shapes

PART_BYTES = 256 * 2**20  # unless one tensor is larger
NAME_BYTES = 1024  # allowed for each tensor in a part's header
INDEX_TIMEOUT_S = 30.0
SLOWEST_BYTES_PER_S = 2**20
MOST_HELPERS = 3  # other buckets that are read at once; each holds one more part in memory


class Part(Frozen):
    size: Count
    digest: Digest


class Index(Document):
    KIND = "checkpoint"
    MAX_BYTES = 2**20

    model: Digest
    parts: Annotated[tuple[Part, ...], Field(fail_fast=True)]


def save(store: Store, paths: RunPaths, master: MasterParams, part_bytes: int = PART_BYTES) -> str:
    """Write a checkpoint, one part at a time. Returns the model's hash. Raises StoreError."""
    model = master.hash()
    parts: list[Part] = []
    for names in _grouped(master.layout.shapes, min(part_bytes, master.spare_bytes or part_bytes)):
        data = safetensors.torch.save({name: master.get(name) for name in names})
        store.write(paths.checkpoint_part(model, len(parts)), data)
        parts.append(Part(size=len(data), digest=sha256(data)))
    store.write(paths.checkpoint_index(model), Index(model=model, parts=tuple(parts)).encode())
    return model


def _grouped(sizes: Shapes, part_bytes: int) -> Iterator[list[str]]:
    """The names of each part's tensors."""
    group: list[str] = []
    size = 0
    for name, shape in sorted(sizes.items()):
        if group and size + 4 * math.prod(shape) > part_bytes:
            yield group
            group, size = [], 0
        group.append(name)
        size += 4 * math.prod(shape)
    yield group


def timeout_s(size: int) -> float:
    return INDEX_TIMEOUT_S + size / SLOWEST_BYTES_PER_S


def read_index(store: Store, address: str, paths: RunPaths, model: str) -> Index:
    """Raises NotFound."""
    place = address, paths.checkpoint_index(model)
    return fetch(store, [place], Index.decode, limit=Index.MAX_BYTES + 1, timeout_s=INDEX_TIMEOUT_S)


def file_sizes(index: Index, paths: RunPaths, model: str) -> dict[str, int]:
    """By key, with the index last."""
    sizes = {paths.checkpoint_part(model, number): part.size for number, part in enumerate(index.parts)}
    return sizes | {paths.checkpoint_index(model): len(index.encode())}


@dataclass(frozen=True)
class Source:
    """The bucket whose index is read, and the other buckets that say they hold the same checkpoint."""

    store: Store
    address: str
    others: Sequence[str] = ()
    background: Background = THREADS


def load(source: Source, paths: RunPaths, model: str, into: MasterParams, keep: bool = False) -> None:
    """Load the parameters with this hash, one part at a time.

    Raises NotFound. The parameters are then as they were if `keep` is set, which takes a second copy of them.
    """
    index = read_index(source.store, source.address, paths, model)
    lacking = dict(into.layout.shapes)
    most = sum(4 * math.prod(shape) + NAME_BYTES for shape in lacking.values())
    if len(index.parts) > len(lacking) or sum(part.size for part in index.parts) > most:
        raise NotFound(f"checkpoint {model[:8]} declares more than the model holds")

    def read_part(number: int, address: str) -> Params:
        part = index.parts[number]
        place = address, paths.checkpoint_part(model, number)
        parse = partial(_tensors, part, into.layout.shapes)
        return fetch(source.store, [place], parse, limit=part.size, timeout_s=timeout_s(part.size))

    if keep:
        into.back_up()
    loaded = False
    try:
        for tensors in _download(source, len(index.parts), read_part):
            while tensors:
                name, tensor = tensors.popitem()
                if lacking.pop(name, None) is None:
                    raise NotFound(f"checkpoint {model[:8]} has other tensors than the run's model")
                into.put(name, tensor)
        if lacking:
            raise NotFound(f"checkpoint {model[:8]} has other tensors than the run's model")
        if not (loaded := into.hash() == model):
            raise NotFound(f"checkpoint {model[:8]} holds another model than its name says")
    finally:
        into.drop_backup(restore=keep and not loaded)


def read(source: Source, paths: RunPaths, model: str, like: Params) -> Params:
    """As `load`, into new tensors on the host that have the shapes of `like`."""
    into = MasterParams({name: torch.empty(tensor.shape) for name, tensor in like.items()})
    load(source, paths, model, into)
    return into.params


def _download(source: Source, count: int, read_part: Callable[[int, str], Params]) -> Iterator[Params]:
    """Every part, in any order. While we read from the first bucket, helpers read from the others.

    We never wait for a helper, and in the end read its part ourselves. So a slow bucket slows nobody down.
    """
    helpers = source.others[:MOST_HELPERS]
    unread, idle = deque(range(count)), list(helpers)
    reading: dict[str, tuple[int, Future[Params]]] = {}
    buckets = deque([source.address, *helpers])

    def read_ourselves(number: int) -> Params:
        """A bucket that fails goes to the back, so that one which hangs costs a single timeout."""
        for _ in helpers:
            with suppress(NotFound):
                return read_part(number, buckets[0])
            buckets.rotate(-1)
        return read_part(number, buckets[0])

    try:
        while unread or reading:
            while idle and len(unread) > 1:
                address, number = idle.pop(0), unread.pop()
                reading[address] = number, source.background.submit(partial(read_part, number, address))
            if not unread:
                _, (number, future) = reading.popitem()
                future.cancel()
                unread.append(number)
            yield read_ourselves(unread.popleft())
            for address in [address for address, (_, future) in reading.items() if future.done()]:
                number, future = reading.pop(address)
                if isinstance(future.exception(), NotFound):  # That bucket is not asked to help again.
                    unread.append(number)
                else:
                    idle.append(address)
                    yield future.result()
    finally:
        for _, future in reading.values():
            future.cancel()


def _tensors(part: Part, wanted: Shapes, data: bytes) -> Params:
    """Torch sees only tensors that the model has: it has many ways to fail on others."""
    if sha256(data) != part.digest:
        raise FormatError("a checkpoint part is cut off or damaged")
    if int.from_bytes(data[:8], "little") > NAME_BYTES * len(wanted):
        raise FormatError("a checkpoint part is not valid safetensors: its header is too long for the model")
    try:
        stored = safetensors.deserialize(data)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise FormatError("a checkpoint part is not valid safetensors") from error
    tensors = {}
    for name, tensor in stored:
        if name not in wanted or (tensor["dtype"], tensor["shape"]) != ("F32", [*wanted[name]]):
            raise FormatError("a checkpoint part has other tensors than the run's model")
        tensors[name] = torch.from_numpy(np.frombuffer(tensor["data"], "<f4")).view(tuple(wanted[name]))
    return tensors
