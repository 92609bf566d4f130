"""Checkpoints: safetensors parts, and an index that is written last and so makes them whole.

A checkpoint lies under its model's hash, which the manifest or a step vouches for. It needs no signature.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Annotated

import numpy as np
import safetensors
import safetensors.torch
import torch
from pydantic import Field
from torch import Tensor

import sparseloco
from gauntlet.evidence import Count, Digest, Frozen
from neurons.protocol.documents import Document, FormatError, sha256
from neurons.protocol.paths import RunPaths
from neurons.storage import Store
from neurons.storage.fetch import NotFound, fetch
from neurons.training.model import Params, shapes
from sparseloco.layout import Shapes

PART_BYTES = 256 * 2**20  # unless one tensor is larger
NAME_BYTES = 1024  # allowed for each tensor in a part's header
INDEX_TIMEOUT_S = 30.0
SLOWEST_BYTES_PER_S = 2**20


class Part(Frozen):
    size: Count
    digest: Digest


class Index(Document):
    KIND = "checkpoint"
    MAX_BYTES = 2**20

    model: Digest
    parts: Annotated[tuple[Part, ...], Field(fail_fast=True)]


def save(store: Store, paths: RunPaths, params: Mapping[str, Tensor], part_bytes: int = PART_BYTES) -> None:
    groups = (
        {n: params[n].cpu().contiguous() for n in names} for names in grouped(shapes(params), part_bytes)
    )
    publish(store, paths, sparseloco.model_hash(params), groups)


def publish(store: Store, paths: RunPaths, model: str, groups: Iterable[Params]) -> None:
    written = list[Part]()
    for data in map(safetensors.torch.save, groups):
        store.write(paths.checkpoint_part(model, len(written)), data)
        written.append(Part(size=len(data), digest=sha256(data)))
    store.write(paths.checkpoint_index(model), Index(model=model, parts=tuple(written)).encode())


def grouped(sizes: Shapes, part_bytes: int) -> Iterator[list[str]]:
    """The names of each part's tensors."""
    group, size = list[str](), 0
    for name, shape in sorted(sizes.items()):
        if group and size + 4 * math.prod(shape) > part_bytes:
            yield group
            group, size = [], 0
        group.append(name)
        size += 4 * math.prod(shape)
    yield group


def load(store: Store, address: str, paths: RunPaths, model: str, like: Mapping[str, Tensor]) -> Params:
    """The parameters with this hash and the shapes of `like`. Raises NotFound unless all are there."""
    params = {
        name: t for part in parts(store, address, paths, model, shapes(like)) for name, t in part.items()
    }
    if sparseloco.model_hash(params) != model:
        raise NotFound(f"checkpoint {model[:8]} holds another model than its name says")
    return params


def parts(store: Store, address: str, paths: RunPaths, model: str, wanted: Shapes) -> Iterator[Params]:
    """Each is read when it is asked for. The caller must check the model's hash. Raises NotFound."""
    place = address, paths.checkpoint_index(model)
    index = fetch(store, [place], Index.decode, limit=Index.MAX_BYTES + 1, timeout_s=INDEX_TIMEOUT_S)
    most = sum(4 * math.prod(shape) + NAME_BYTES for shape in wanted.values())
    if len(index.parts) > len(wanted) or sum(part.size for part in index.parts) > most:
        raise NotFound(f"checkpoint {model[:8]} declares more than the model holds")

    def each(lacking: Shapes) -> Iterator[Params]:
        for number, part in enumerate(index.parts):
            place = address, paths.checkpoint_part(model, number)
            timeout_s = INDEX_TIMEOUT_S + part.size / SLOWEST_BYTES_PER_S
            found = fetch(
                store, [place], partial(_tensors, part, lacking), limit=part.size, timeout_s=timeout_s
            )
            lacking = {name: shape for name, shape in lacking.items() if name not in found}
            yield found
        if lacking:
            raise NotFound(f"checkpoint {model[:8]} has other tensors than the run's model")

    return each(wanted)


def _tensors(part: Part, wanted: Shapes, data: bytes) -> Params:
    """Torch sees only tensors that the model still lacks: it has many ways to fail on others."""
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
