"""A trainer's state in about 4 bytes a parameter: 8 bits for each moment, and 16 for error feedback.

A miner goes on from the rounded state, so an audit that starts from these bytes starts where the miner did.
They are the same for any count of ranks. Any bytes of the right length decode to a state that is safe to use.
"""

import math
from collections.abc import Callable, Iterator

from torch import Tensor

from neurons.common.errors import FormatError
from neurons.training.codes import CODES, floats
from neurons.training.optimizers import Role, Shape
from neurons.training.trainer import Trainer

PART_BYTES = 256 * 2**20  # unless one parameter's state is larger
PARTS_AT_ONCE = 8  # that a miner hashes and writes, each on a thread

Tensors = dict[str, Tensor]  # one parameter's state by kind, whole, flat and on the host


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
        for names in self.names:
            yield b"".join(map(self.trainer.round_state, names))

    def load(self, read_part: Callable[[int], bytes]) -> Iterator[None]:
        """Give the trainer this state. It yields after each part."""
        for number in range(len(self.sizes)):
            for name, tensors in self.decode(number, read_part(number)):
                self.trainer.put_state(name, tensors)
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
                    tensors[kind] = floats(rest, 1)
                else:
                    tensors[kind] = CODES[role].decode(rest, math.prod(shape))
                rest = rest[stored_bytes(role, shape) :]
            yield name, tensors


def stored_bytes(role: Role, shape: Shape) -> int:
    return 4 if role is Role.COUNT else CODES[role].size(math.prod(shape))
