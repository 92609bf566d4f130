"""One replica's side of SparseLoCo: from deltas to a payload, keeping what was not sent."""

from collections.abc import Mapping

import torch
from torch import Tensor

from sparseloco import backends, wire
from sparseloco.layout import TILE, Layout, Shapes

# Once a sum passes 2^125, adding a delta within the limit no longer changes it, so it cannot overflow fp32.
MAX_DELTA, MAX_ERROR = 2.0**100, 2.0**126


class NonFiniteError(ValueError):
    """A delta holds NaN, infinity or a value that would overflow. Nothing was changed."""


class Compressor:
    """Sends the k largest of every 4096 values at 2 bits each. `beta` is the decay of what stays behind.

    `error` is the error feedback: an fp32 tensor for each shape, on `device`.
    """

    def __init__(
        self,
        shapes: Shapes,
        k: int = 64,
        beta: float = 0.95,
        *,
        device: torch.device | str = "cpu",
        backend: backends.BackendName = "auto",
    ) -> None:
        if k not in range(1, TILE + 1):
            raise ValueError(f"k is {k!r}; choose a whole number from 1 to {TILE}")
        if not 0 <= beta <= 1:
            raise ValueError(f"beta is {beta!r}; choose 0 to 1")
        self.layout = Layout(shapes)
        self.k = int(k)
        self.beta = float(beta)
        self.device = torch.device(device)
        self._backend = backend
        backends.choose(backend, self.device)
        self.error = {
            name: torch.zeros(shape, dtype=torch.float32, device=device)
            for name, shape in self.layout.shapes.items()
        }

    def compress(self, deltas: Mapping[str, Tensor]) -> bytes:
        """Add the deltas (θ − θ_local) to the error feedback, and take its largest values out as bytes."""
        segments, backend = self.layout.segments, backends.choose(self._backend, self.device)
        delta = self._checked(deltas, MAX_DELTA)
        error = {name: tensor.view(-1) for name, tensor in self.error.items()}
        if isinstance(backend, backends.Batched):
            return wire.pack(
                self.layout, self.k, backend.compress_all(error, delta, self.layout, self.k, self.beta)
            )

        def compress(number: int) -> wire.Coded:
            segment = segments[number]
            return backend.compress(segment.of(error), segment.of(delta), segment, self.k, self.beta)

        return wire.pack(self.layout, self.k, backends.each_segment(compress, self.layout, self.device))

    def reset(self) -> None:
        """Forget all that has not been sent."""
        for tensor in self.error.values():
            tensor.zero_()

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of the error feedback."""
        return {name: tensor.clone() for name, tensor in self.error.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self._checked(state, MAX_ERROR).items():
            self.error[name].view(-1).copy_(tensor)

    def _checked(self, tensors: Mapping[str, Tensor], limit: float) -> dict[str, Tensor]:
        """The tensors, flat and on our device. All are read before any is used, so a refusal is whole."""
        self.layout.require(tensors)
        segments, backend = self.layout.segments, backends.choose(self._backend, self.device)
        flat = {}
        for name, tensor in tensors.items():
            dtype = torch.bfloat16 if tensor.dtype == torch.bfloat16 else torch.float32
            flat[name] = tensor.detach().to(self.device, dtype).contiguous().view(-1)
        if isinstance(backend, backends.Batched):
            names = [name for name, span in self.layout.spans.items() if span]
            sound = backend.within_all([flat[name] for name in names], limit)
        else:
            names = [segment.name for segment in segments]
            sound = backends.each_segment(
                lambda number: backend.within(segments[number].of(flat), limit), self.layout, self.device
            )
        if not all(sound):
            name = names[sound.index(False)]
            raise NonFiniteError(
                f"tensor {name!r} is not finite: it holds NaN, infinity or a value over {limit:.0e}"
            )
        return flat
