"""A trainer's state in about 4 bytes a parameter: 8 bits for each moment, and 16 for error feedback.

A miner goes on from the rounded state, so an audit that starts from these bytes starts where the miner did.
They are the same for any count of ranks. Any bytes of the right length decode to a state that is safe to use.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from neurons.common.errors import FormatError
from neurons.training.optimizers import Role, Shape
from neurons.training.trainer import Trainer

BLOCK = 128  # values that share one fp32 scale
PART_BYTES = 256 * 2**20  # unless one parameter's state is larger
MAX_SCALE = 2.0**60  # so that no square overflows

Tensors = dict[str, Tensor]  # one parameter's state by kind, whole, flat and on the host


@dataclass(frozen=True)
class Code:
    """A value is its block's scale × (code / the largest code) ** power. So small ones get more codes."""

    dtype: str
    power: int

    def size(self, values: int) -> int:
        return 4 * math.ceil(values / BLOCK) + np.dtype(self.dtype).itemsize * values

    def encode(self, values: Tensor, keeps_nonzero: bool) -> bytes:
        blocks = F.pad(values.nan_to_num(), (0, -len(values) % BLOCK)).view(-1, BLOCK)
        scales = blocks.abs().amax(dim=1, keepdim=True)
        codes = (
            (blocks.abs() / scales).nan_to_num_().pow_(1 / self.power).mul_(np.iinfo(self.dtype).max).round_()
        )
        codes = (codes.clamp_(min=1) if keeps_nonzero else codes).mul_(blocks.sign()).view(-1)[: len(values)]
        return scales.numpy().astype("<f4").tobytes() + codes.numpy().astype(self.dtype).tobytes()

    def decode(self, data: memoryview, values: int) -> Tensor:
        blocks = math.ceil(values / BLOCK)
        scales = _floats(data, blocks).clamp_(max=MAX_SCALE)
        shares = torch.zeros(blocks * BLOCK)
        shares.numpy()[:values] = np.frombuffer(data, self.dtype, values, offset=4 * blocks)
        shares.div_(np.iinfo(self.dtype).max)
        if self.power > 1:
            shares.mul_(shares.abs().pow_(self.power - 1))
        return shares.view(-1, BLOCK).mul_(scales[:, None]).view(-1)[:values]


CODES = {
    # bf16 is too coarse to show a short window's work beside what error feedback already holds.
    Role.ERROR: Code("<i2", 1),
    Role.MOMENTUM: Code("i1", 2),
    Role.SQUARES: Code("i1", 4),
}


class StateCodec:
    """The parts of one model's state under one optimizer."""

    def __init__(self, trainer: Trainer, part_bytes: int = PART_BYTES) -> None:
        self.trainer = trainer
        self.names: list[list[str]] = []  # of each part's parameters
        self.sizes: list[int] = []  # of each part, in bytes
        for name, shape in trainer.shards.layout.shapes.items():
            size = sum(stored_bytes(role, shape) for role in trainer.roles(name).values())
            if not self.sizes or self.sizes[-1] + size > part_bytes:
                self.names.append([])
                self.sizes.append(0)
            self.names[-1].append(name)
            self.sizes[-1] += size

    def round(self) -> Iterator[bytes]:
        """Each part of the trainer's state. The trainer is left with just what the parts hold."""
        for number, names in enumerate(self.names):
            part = b"".join(_encode(self.trainer.get_state(name), self.trainer.roles(name)) for name in names)
            self._load_part(number, part)
            yield part

    def load(self, read_part: Callable[[int], bytes]) -> Iterator[None]:
        """Give the trainer this state. It yields after each part."""
        for number in range(len(self.sizes)):
            self._load_part(number, read_part(number))
            yield

    def decode(self, number: int, part: bytes) -> Iterator[tuple[str, Tensors]]:
        """Each parameter's name and state. Raises FormatError if the part has the wrong length."""
        if len(part) != self.sizes[number]:
            raise FormatError(
                f"part {number} of the state has {len(part)} bytes, and not {self.sizes[number]}"
            )
        rest = memoryview(part)
        for name in self.names[number]:
            shape = self.trainer.shards.layout.shapes[name]
            tensors = {}
            for kind, role in self.trainer.roles(name).items():
                if role is Role.COUNT:
                    tensors[kind] = _floats(rest, 1)
                else:
                    values = CODES[role].decode(rest, math.prod(shape))
                    tensors[kind] = values.abs_() if role is Role.SQUARES else values
                rest = rest[stored_bytes(role, shape) :]
            yield name, tensors

    def _load_part(self, number: int, part: bytes) -> None:
        for name, tensors in self.decode(number, part):
            self.trainer.put_state(name, tensors)


def stored_bytes(role: Role, shape: Shape) -> int:
    return 4 if role is Role.COUNT else CODES[role].size(math.prod(shape))


def _encode(tensors: Tensors, roles: Mapping[str, Role]) -> bytes:
    """A second moment never rounds to zero, since the optimizer divides by it."""
    return b"".join(
        tensors[kind].numpy().astype("<f4").tobytes()
        if role is Role.COUNT
        else CODES[role].encode(tensors[kind], keeps_nonzero=role is Role.SQUARES)
        for kind, role in roles.items()
    )


def _floats(data: memoryview, count: int) -> Tensor:
    """They are finite and not negative, whatever the bytes."""
    return torch.from_numpy(np.frombuffer(data, "<f4", count).astype(np.float32)).nan_to_num_().abs_()
