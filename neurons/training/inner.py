"""A miner's local training: AdamW steps from the shared parameters, and the payload that they make."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

import sparseloco
from neurons.protocol.manifest import Manifest
from neurons.stopping import undisturbed
from neurons.training.devices import CPU, Compute
from neurons.training.model import backward, overwrite, shapes

CPU_DEVICE = torch.device("cpu")
ERROR = "error"
MOMENTS = ("step", "exp_avg", "exp_avg_sq")  # AdamW's own names


class Trainer:
    def __init__(
        self, model: nn.Module, manifest: Manifest, micro_batch: int, compute: Compute = CPU
    ) -> None:
        self.model = model.train()
        self.manifest = manifest
        self.micro_batch = micro_batch
        self.compute = compute
        self.stepped = self._stepped()
        self.params = {name: param.detach() for name, param in self.stepped.items()}
        self.compressor = self._compressor(
            CPU_DEVICE if compute.error_on_host else next(model.parameters()).device
        )
        inner, stepped = manifest.inner, self.stepped.values()
        self.optimizer = torch.optim.AdamW(
            [
                {"params": [p for p in stepped if p.ndim > 1], "weight_decay": inner.weight_decay},
                {"params": [p for p in stepped if p.ndim <= 1], "weight_decay": 0.0},
            ],
            betas=inner.betas,
            eps=inner.eps,
            fused=True,
        )

    def train(self, start: Mapping[str, Tensor], applied: int, batches: Iterable[Tensor]) -> list[float]:
        """One step for each batch. Returns their losses. The optimizer's moments carry across windows."""
        self.begin(start)
        losses = [
            self.step(batch, self.manifest.learning_rate(applied, i)) for i, batch in enumerate(batches)
        ]
        self.drop_gradient()
        return losses

    def begin(self, start: Mapping[str, Tensor]) -> None:
        overwrite(self.params, start)

    def step(self, batch: Tensor, lr: float) -> float:
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        loss = self.backward(batch)
        self._clip_gradient()
        with undisturbed():
            self.optimizer.step()
        return loss

    def backward(self, batch: Tensor) -> float:
        return backward(self.model, batch, self.micro_batch, self.compute)

    def drop_gradient(self) -> None:
        self.model.zero_grad()
        self.optimizer.zero_grad()

    def compress(self, start: Mapping[str, Tensor]) -> bytes:
        """θ − θ_local as a payload. Raises NonFiniteError if training diverged."""
        for name, param in self.params.items():
            # In place: the next window overwrites it anyway.
            torch.sub(start[name].to(param.device), param, out=param)
        with undisturbed():
            return self.compressor.compress(self.params)

    def adopt(self, manifest: Manifest) -> None:
        """An amended one. The moments and the error feedback carry over."""
        self.manifest, self.compressor.k = manifest, manifest.outer.k

    def state(self) -> dict[str, Tensor]:
        """Views of the error feedback and the moments, as `kind/parameter`."""
        state = {f"{ERROR}/{name}": error for name, error in self.compressor.error.items()}
        for name, param in self.stepped.items():
            state |= {f"{kind}/{name}": value for kind, value in self.optimizer.state.get(param, {}).items()}
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Raises ValueError, and changes nothing, unless `state` is of this model."""
        moments = {}
        for name, param in self.stepped.items():
            held = {kind: state[key] for kind in MOMENTS if (key := f"{kind}/{name}") in state}
            if held and [value.shape for value in held.values()] != [(), param.shape, param.shape]:
                raise ValueError(f"the optimizer's state for {name} is not whole")
            moments[param] = held
        errors = {key.partition("/")[2]: value for key, value in state.items() if key.startswith(f"{ERROR}/")}
        self.compressor.load_state_dict(errors)
        for param, held in moments.items():
            self.optimizer.state[param] = {
                k: v.to(param.device, torch.float32, copy=True) for k, v in held.items()
            }

    def reset(self) -> None:
        self.optimizer.state.clear()
        self.compressor.reset()

    def _stepped(self) -> dict[str, nn.Parameter]:
        return dict(self.model.named_parameters())

    def _compressor(self, device: torch.device) -> sparseloco.Compressor:
        outer = self.manifest.outer
        return sparseloco.Compressor(shapes(self.params), outer.k, outer.beta, device=device)

    def _clip_gradient(self) -> None:
        nn.utils.clip_grad_norm_(self.stepped.values(), self.manifest.inner.max_grad_norm)
