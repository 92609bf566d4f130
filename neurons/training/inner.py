"""A miner's local training: AdamW steps from the shared parameters, and the payload that they make."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

import sparseloco
from neurons.protocol.manifest import Manifest
from neurons.stopping import undisturbed
from neurons.training.devices import CPU, Compute
from neurons.training.model import backward, overwrite, parameters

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
        self.params = parameters(model)
        shapes = {name: param.shape for name, param in self.params.items()}
        device = next(model.parameters()).device
        self.compressor = sparseloco.Compressor(shapes, manifest.outer.k, manifest.outer.beta, device=device)
        inner = manifest.inner
        self.optimizer = torch.optim.AdamW(
            [
                {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": inner.weight_decay},
                {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
            ],
            betas=inner.betas,
            eps=inner.eps,
            fused=True,
        )

    def train(self, start: Mapping[str, Tensor], applied: int, batches: Iterable[Tensor]) -> list[float]:
        """One step for each batch. Returns their losses. The optimizer's moments carry across windows."""
        overwrite(self.params, start)
        losses = []
        for step, batch in enumerate(batches):
            for group in self.optimizer.param_groups:
                group["lr"] = self.manifest.learning_rate(applied, step)
            losses.append(backward(self.model, batch, self.micro_batch, self.compute))
            nn.utils.clip_grad_norm_(self.model.parameters(), self.manifest.inner.max_grad_norm)
            with undisturbed():
                self.optimizer.step()
        self.model.zero_grad()
        return losses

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
        for name, param in self.model.named_parameters():
            state |= {f"{kind}/{name}": value for kind, value in self.optimizer.state.get(param, {}).items()}
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Raises ValueError, and changes nothing, unless `state` is of this model."""
        moments = {}
        for name, param in self.model.named_parameters():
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
