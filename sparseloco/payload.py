"""A payload that has passed every check, and what can be read from it without making it dense."""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from sparseloco import backends, wire
from sparseloco.layout import Layout, Shapes

Bytes = bytes | bytearray | memoryview


def frozen(data: Bytes) -> bytes:
    """A copy of a mutable buffer, so that the bytes that were checked are the bytes that are used."""
    if not isinstance(data, Bytes):
        raise TypeError(f"a payload is bytes, not {type(data).__name__}")
    return bytes(data)


class Payload:
    """Checks `data` against the layout, and raises PayloadError unless all of it is valid."""

    def __init__(
        self, data: Bytes | wire.Frame, layout: Layout, *, backend: backends.BackendName = "auto"
    ) -> None:
        self.layout = layout
        self.frame = data if isinstance(data, wire.Frame) else wire.unpack(frozen(data), layout)
        self._backend = backend
        self._highs = backends.choose(backend).survey(self.frame, layout)
        wire.refuse(
            layout, self._highs < 0, "positions that are badly coded, outside it or too many for a tile"
        )

    @property
    def k(self) -> int:
        return self.frame.k

    @property
    def count(self) -> int:
        """How many values were sent."""
        return int(self.frame.counts.sum())

    @cached_property
    def norms(self) -> dict[str, float]:
        """Each tensor's L2 norm, from levels and code counts. It is the same on every machine."""
        low, high = np.square(self.frame.levels.astype(np.float64)).T
        squares = (self.frame.counts - self._highs) * low + self._highs * high
        return {name: math.sqrt(math.fsum(squares[span])) for name, span in self.layout.spans.items()}

    @property
    def magnitudes(self) -> dict[str, float]:
        """The root mean square of the values that were sent, for each tensor that has any."""
        counts = {name: int(self.frame.counts[span].sum()) for name, span in self.layout.spans.items()}
        return {name: self.norms[name] / math.sqrt(count) for name, count in counts.items() if count}

    @property
    def norm(self) -> float:
        return math.sqrt(math.fsum(norm * norm for norm in self.norms.values()))

    def sparse(self, name: str) -> tuple[Tensor, Tensor]:
        """The indices into the flattened tensor, and the fp32 values, that were sent for it."""
        return self.sparse_segments(self.layout.spans[name])

    def sparse_segments(self, numbers: range) -> tuple[Tensor, Tensor]:
        """As `sparse`, for these segments of one tensor."""
        indices = [np.empty(0, np.int64)]
        values = [np.empty(0, np.float32)]
        for number in numbers:
            segment = self.layout.segments[number]
            levels = self.frame.levels[number]
            position, code = backends.choose(self._backend).decode(self.frame, number)
            indices.append(segment.start + segment.tiles.index(position))
            values.append(np.concatenate([levels, -levels])[code])
        return torch.from_numpy(np.concatenate(indices)), torch.from_numpy(np.concatenate(values))


def decompress(
    payload: Bytes, shapes: Shapes, *, backend: backends.BackendName = "auto"
) -> dict[str, Tensor]:
    """The update as dense fp32 tensors on the CPU."""
    checked = Payload(payload, Layout(shapes), backend=backend)
    dense = {
        name: torch.zeros(tuple(shape), dtype=torch.float32, device="cpu") for name, shape in shapes.items()
    }
    for name, tensor in dense.items():
        index, value = checked.sparse(name)
        tensor.view(-1)[index] = value
    return dense
