"""One replica's side of SparseLoCo: from pseudo-gradients to a payload, keeping what was not sent."""

import struct
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from sparseloco import backends, threads, wire
from sparseloco.errors import NonFiniteError
from sparseloco.layout import TILE, Shapes
from sparseloco.shards import Shards, flatten

# Once a sum passes 2^125, adding a delta within the limit no longer changes it, so it cannot overflow fp32.
MAX_DELTA = 2.0**100
MAX_ERROR = 2.0**126
CODED_HEADER = struct.Struct("<Idd")  # a `wire.Coded` without its body, as it goes between ranks


class Compressor:
    """Sends the k largest of every 4096 values at 2 bits each. `beta` is the decay of what stays behind.

    `error` is the error feedback: an fp32 tensor for each shape, on `device`. Given the `Shards` of several
    ranks in place of shapes, each rank passes its own shards, and keeps the error feedback of
    `shards.owned(name)`, flat.
    """

    def __init__(
        self,
        shapes: Shapes | Shards,
        k: int = 64,
        beta: float = 0.95,
        *,
        device: torch.device | str = "cpu",
        backend: backends.BackendName = "auto",
    ) -> None:
        self.k = k
        if not 0 <= beta <= 1:
            raise ValueError(f"beta is {beta!r}; choose 0 to 1")
        self.beta = float(beta)
        self.shards = shapes if isinstance(shapes, Shards) else Shards(shapes, "alone")
        self.layout = self.shards.layout
        self.device = torch.device(device)
        self._backend = backend
        backends.choose(backend, self.device)  # It raises if the backend does not suit the device.
        self.error = {
            name: torch.zeros(
                len(self.shards.owned(name)) if self.is_sharded else shape, dtype=torch.float32, device=device
            )
            for name, shape in self.layout.shapes.items()
        }

    @property
    def k(self) -> int:
        return self._k

    @k.setter
    def k(self, k: int) -> None:
        if k not in range(1, TILE + 1):
            raise ValueError(f"k is {k!r}; choose a whole number from 1 to {TILE}")
        self._k = int(k)

    @property
    def is_sharded(self) -> bool:
        return self.shards.size > 1

    def compress(self, deltas: Mapping[str, Tensor]) -> bytes:
        """Add the deltas (θ − θ_local) to the error feedback, and take its largest values out as bytes.

        On shards it is collective. Every rank gets the whole payload, and if one's deltas are bad, all raise.
        """
        backend = backends.choose(self._backend, self.device)
        code = self._code_shards if self.is_sharded else self._code_whole
        return wire.pack(self.layout, self.k, code(deltas, backend))

    def reset(self) -> None:
        """Forget all that has not been sent."""
        for tensor in self.error.values():
            tensor.zero_()

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of this rank's error feedback."""
        return {name: tensor.clone() for name, tensor in self.error.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Take what this rank saved, at the same number of ranks. A refusal changes nothing."""
        if self.is_sharded:
            self.shards.require_owned(state)
        else:
            self.layout.require(state)
        for name, tensor in state.items():
            _require_within(MAX_ERROR, name, tensor)
        for name, error in self.error.items():
            error.copy_(state[name].detach())

    def _code_whole(self, deltas: Mapping[str, Tensor], backend: backends.Backend) -> list[wire.Coded]:
        self.layout.require(deltas)
        delta = {name: flatten(tensor).to(self.device) for name, tensor in deltas.items()}
        error = {name: tensor.view(-1) for name, tensor in self.error.items()}
        self._require_finite(delta, backend)
        if isinstance(backend, backends.Batched):
            return backend.compress_all(error, delta, self.layout, self.k, self.beta)

        def code(number: int) -> wire.Coded:
            segment = self.layout.segments[number]
            return backend.compress(segment.of(error), segment.of(delta), segment, self.k, self.beta)

        return threads.each_segment(code, self.layout, self.device)

    def _code_shards(self, deltas: Mapping[str, Tensor], backend: backends.Backend) -> list[wire.Coded]:
        first = {name: self.shards.owned(name).start for name in self.error}

        def code(number: int, delta: Tensor) -> bytes:
            segment = self.layout.segments[number]
            error = self.error[segment.name][segment.start - first[segment.name] :][: segment.size]
            coded = backend.compress(error, delta, segment, self.k, self.beta)
            return CODED_HEADER.pack(coded.values, coded.low, coded.high) + coded.body

        results = self.shards.each_segment(
            code,
            deltas,
            self.device,
            purpose=f"compress with k={self.k} and beta={self.beta}",
            check=partial(_require_within, MAX_DELTA),
        )
        return [wire.Coded._make((*CODED_HEADER.unpack_from(r), r[CODED_HEADER.size :])) for r in results]

    def _require_finite(self, delta: Mapping[str, Tensor], backend: backends.Backend) -> None:
        """All tensors are checked before any is used, so that a refusal changes nothing."""
        segments = self.layout.segments
        if isinstance(backend, backends.Batched):
            names = [name for name, span in self.layout.spans.items() if span]
            within = backend.within_all([delta[name] for name in names], MAX_DELTA)
        else:
            names = [segment.name for segment in segments]
            within = threads.each_segment(
                lambda number: backend.within(segments[number].of(delta), MAX_DELTA), self.layout, self.device
            )
        if not all(within):
            raise _not_finite(names[within.index(False)], MAX_DELTA)


def _require_within(limit: float, name: str, tensor: Tensor) -> None:
    if tensor.numel() and not backends.choose("auto", tensor.device).within(flatten(tensor), limit):
        raise _not_finite(name, limit)


def _not_finite(name: str, limit: float) -> NonFiniteError:
    return NonFiniteError(
        f"tensor {name!r} is not finite: it holds NaN, infinity or a value over {limit:.0e}"
    )
