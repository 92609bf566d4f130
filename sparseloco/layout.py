"""How tensors are cut into tiles and segments. Both follow from the shapes alone."""

import hashlib
import json
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

SIDE = 64
TILE = SIDE * SIDE
SEGMENT = 64 * TILE  # the least size of a segment that is not its tensor's last

Shapes = Mapping[str, Sequence[int]]
Ints = NDArray[np.int64]
Count = TypeVar("Count", int, Ints)


def kept(k: int, size: Count) -> Count:
    """How many values a tile of `size` may send: k in proportion, rounded up."""
    return (k * size + TILE - 1) // TILE


@dataclass(frozen=True)
class Tiles:
    """A segment's tiles, left to right and then down.

    A value's *index* is its place in memory. Its *position* is its place when the tiles are read
    one after another, each row by row; positions are what the wire carries.
    """

    cols: int
    origin: Ints  # index of each tile's first value
    width: Ints
    size: Ints
    first: Ints  # position of each tile's first value

    def index(self, position: Ints) -> Ints:
        tile = np.searchsorted(self.first, position, side="right") - 1
        row, col = np.divmod(position - self.first[tile], self.width[tile])
        return np.asarray(self.origin[tile] + row * self.cols + col)


@lru_cache(maxsize=256)
def _tiles(size: int, cols: int) -> Tiles:
    band, col = np.meshgrid(np.arange(0, size, SIDE * cols), np.arange(0, cols, SIDE), indexing="ij")
    width = np.minimum(SIDE, cols - col).ravel()
    sizes = np.minimum(SIDE * cols, size - band).ravel() * width // cols
    return Tiles(cols, (band + col).ravel(), width, sizes, np.cumsum(sizes) - sizes)


@dataclass(frozen=True)
class Segment:
    """A band of whole tiles, contiguous in its tensor. It has its own levels and decodes alone."""

    name: str
    start: int
    size: int
    cols: int

    @property
    def tiles(self) -> Tiles:
        return _tiles(self.size, self.cols)

    def of(self, flat: Mapping[str, Tensor]) -> Tensor:
        return flat[self.name][self.start : self.start + self.size]


def _segments(name: str, shape: tuple[int, ...]) -> list[Segment]:
    size = math.prod(shape)
    if size == 0:
        return []
    # Read as rows of 64, a vector's runs of 4096 are tiles like any other.
    cols = shape[-1] if len(shape) > 1 else SIDE
    band = SIDE * cols
    step = band * -(-SEGMENT // band)
    return [Segment(name, start, min(step, size - start), cols) for start in range(0, size, step)]


class Layout:
    """The segments of a set of named tensors, in the order of their names."""

    _keeps: tuple[int, Ints] | None = None

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = {name: tuple(map(operator.index, shapes[name])) for name in sorted(shapes)}
        self.segments: list[Segment] = []
        self.spans: dict[str, range] = {}  # each tensor's places in `segments`
        for name, shape in self.shapes.items():
            if any(side < 0 for side in shape):
                raise ValueError(f"{name!r} has a negative side in its shape {shape}")
            first = len(self.segments)
            self.segments += _segments(name, shape)
            self.spans[name] = range(first, len(self.segments))
        self.sizes: Ints = np.array([segment.size for segment in self.segments], np.int64)
        self.digest = hashlib.sha256(json.dumps(self.shapes, separators=(",", ":")).encode()).digest()

    @staticmethod
    def of(tensors: Mapping[str, Tensor]) -> "Layout":
        """The last one is kept, with all that it has worked out, since each step asks for the same."""
        return _last_layout(tuple((name, tensor.shape) for name, tensor in tensors.items()))

    @cached_property
    def tile_sizes(self) -> Ints:
        """The size of every tile of every segment."""
        return np.concatenate([np.empty(0, np.int64), *(s.tiles.size for s in self.segments)])

    @cached_property
    def tile_bounds(self) -> Ints:
        """Segment i has the tiles from `tile_bounds[i]` up to `tile_bounds[i + 1]`."""
        return np.cumsum([0, *(len(s.tiles.size) for s in self.segments)], dtype=np.int64)

    def tile_keeps(self, k: int) -> Ints:
        """The most values that each tile may send. The array is shared: do not change it."""
        last = self._keeps  # only one k is remembered, since a hostile payload may name any
        if last is None or last[0] != k:
            last = self._keeps = k, kept(k, self.tile_sizes)
        return last[1]

    def capacity(self, k: int) -> Ints:
        """The most values that each segment may send."""
        return np.add.reduceat(self.tile_keeps(k), self.tile_bounds[:-1])

    def require_names(self, names: Iterable[str]) -> None:
        """Raise ValueError unless these are the layout's names."""
        if odd := sorted(self.shapes.keys() ^ set(names)):
            raise ValueError(f"tensor {odd[0]!r} is {'missing' if odd[0] in self.shapes else 'unknown'}")

    def require(self, tensors: Mapping[str, Tensor]) -> None:
        """Raise ValueError unless these are floating-point tensors with the layout's names and shapes."""
        self.require_names(tensors)
        for name, shape in self.shapes.items():
            tensor = tensors[name]
            if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
                raise ValueError(f"tensor {name!r} is not a dense torch tensor")
            if tensor.shape != shape:
                raise ValueError(f"tensor {name!r} has shape {tuple(tensor.shape)}, not {shape}")
            if not tensor.is_floating_point():
                raise ValueError(f"tensor {name!r} is {tensor.dtype}, not floating point")


@lru_cache(1)
def _last_layout(shapes: tuple[tuple[str, Sequence[int]], ...]) -> Layout:
    return Layout(dict(shapes))
