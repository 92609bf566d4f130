"""A miner's local training: AdamW steps from the shared parameters, and the payload that they make."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

import sparseloco
from neurons.protocol.manifest import Manifest
from neurons.training.model import backward, overwrite, parameters


class Trainer:
    def __init__(self, model: nn.Module, manifest: Manifest, micro_batch: int) -> None:
        self.model = model.train()
        self.manifest = manifest
        self.micro_batch = micro_batch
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
            losses.append(backward(self.model, batch, self.micro_batch))
            nn.utils.clip_grad_norm_(self.model.parameters(), self.manifest.inner.max_grad_norm)
            self.optimizer.step()
        self.model.zero_grad()
        return losses

    def compress(self, start: Mapping[str, Tensor]) -> bytes:
        """θ − θ_local as a payload. Raises NonFiniteError if training diverged."""
        for name, param in self.params.items():
            torch.sub(start[name], param, out=param)  # in place: the next window overwrites it anyway
        return self.compressor.compress(self.params)

    def reset(self) -> None:
        self.optimizer.state.clear()
        self.compressor.reset()
