"""One replica's side of SparseLoCo, shared among the ranks that hold its model."""

import struct
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from sparseloco import backends, wire
from sparseloco.compressor import MAX_DELTA, MAX_ERROR, NonFiniteError
from sparseloco.layout import TILE
from sparseloco.sharded.collectives import Device
from sparseloco.sharded.shards import Shards, flatten

CODED = struct.Struct("<Idd")  # a `wire.Coded` up to its body


class ShardedCompressor:
    """`sparseloco.Compressor` for a sharded model.

    `error` is the error feedback of `shards.owned(name)`, flat and fp32. It lives on `device`, by default
    that of the shards, and the work is done there: deltas from elsewhere cross one tensor at a time.
    """

    def __init__(
        self, shards: Shards, k: int = 64, beta: float = 0.95, *, device: Device | None = None
    ) -> None:
        if not 0 <= beta <= 1:
            raise ValueError(f"beta is {beta!r}; choose 0 to 1")
        self.shards = shards
        self.layout = shards.layout
        self.k = k
        self.beta = float(beta)
        self.device = shards.device if device is None else torch.device(device)
        self.error = {
            name: torch.zeros(len(shards.owned(name)), dtype=torch.float32, device=self.device)
            for name in self.layout.shapes
        }

    @property
    def k(self) -> int:
        return self._k

    @k.setter
    def k(self, k: int) -> None:
        if k not in range(1, TILE + 1):
            raise ValueError(f"k is {k!r}; choose a whole number from 1 to {TILE}")
        self._k = int(k)

    def compress(self, local_deltas: Mapping[str, Tensor]) -> bytes:
        """Collective: the whole model's payload, on every rank. If one rank's deltas are bad, all raise."""
        backend = backends.choose("auto", self.device)
        first = {name: self.shards.owned(name).start for name in self.error}

        def compress(number: int, delta: Tensor) -> bytes:
            segment = self.layout.segments[number]
            error = self.error[segment.name][segment.start - first[segment.name] :][: segment.size]
            coded = backend.compress(error, delta, segment, self.k, self.beta)
            return CODED.pack(coded.values, coded.low, coded.high) + coded.body

        results = self.shards.each_segment(
            compress,
            local_deltas,
            self.device,
            purpose=f"compress with k={self.k} and beta={self.beta}",
            check=partial(_require_within, MAX_DELTA),
        )
        coded = [wire.Coded._make((*CODED.unpack_from(r), r[CODED.size :])) for r in results]
        return wire.pack(self.layout, self.k, coded)

    def reset(self) -> None:
        """Forget all that has not been sent."""
        for tensor in self.error.values():
            tensor.zero_()

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of this rank's error feedback."""
        return {name: tensor.clone() for name, tensor in self.error.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Take what this rank saved, at the same number of ranks. A refusal changes nothing."""
        self.check_state(state)
        for name, error in self.error.items():
            error.copy_(state[name].detach())

    def check_state(self, state: Mapping[str, Tensor]) -> None:
        """Raise ValueError if `load_state_dict` would."""
        if odd := sorted(self.error.keys() ^ state.keys()):
            raise ValueError(f"tensor {odd[0]!r} is {'missing' if odd[0] in self.error else 'unknown'}")
        for name, error in self.error.items():
            if not isinstance(state[name], Tensor) or state[name].shape != error.shape:
                raise ValueError(
                    f"tensor {name!r} is not the {len(error)} values that rank {self.shards.rank} of "
                    f"{self.shards.size} owns; load what the same rank saved, at the same number of ranks"
                )
            _require_within(MAX_ERROR, name, state[name])


def _require_within(limit: float, name: str, tensor: Tensor) -> None:
    if tensor.numel() and not backends.choose("auto", tensor.device).within(flatten(tensor), limit):
        raise NonFiniteError(
            f"tensor {name!r} is not finite: it holds NaN, infinity or a value over {limit:.0e}"
        )
