"""A miner's local training: inner steps from the shared parameters, and the payload that they make."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, repeat

import torch
from torch import Tensor, nn

import sparseloco
from neurons.common.signals import defer_signals
from neurons.protocol.manifest import Manifest
from neurons.training.devices import CPU, DeviceConfig
from neurons.training.model import Params, backward, overwrite, shapes
from neurons.training.muon import MOMENTUM, Muon, hidden_matrices

CPU_DEVICE = torch.device("cpu")
ERROR = "error"
MOMENTS = ("step", "exp_avg", "exp_avg_sq")  # AdamW's own names


class Trainer:
    def __init__(
        self, model: nn.Module, manifest: Manifest, micro_batch: int, device_config: DeviceConfig = CPU
    ) -> None:
        self.model = model.train()
        self.manifest = manifest
        self.micro_batch = micro_batch
        self.device_config = device_config
        self.stepped = self._stepped()
        self.params = {name: param.detach() for name, param in self.stepped.items()}
        self.compressor = self._compressor(
            CPU_DEVICE if device_config.error_on_host else next(model.parameters()).device
        )
        inner = manifest.inner
        hidden = hidden_matrices(model) if inner.optimizer == "muon" else {}
        self.hidden = {name: self.stepped[name] for name in hidden}  # Muon's; the rest are AdamW's
        stepped = [param for name, param in self.stepped.items() if name not in hidden]
        self.optimizer = torch.optim.AdamW(
            [
                {"params": [p for p in stepped if p.ndim > 1], "weight_decay": inner.weight_decay},
                {"params": [p for p in stepped if p.ndim <= 1], "weight_decay": 0.0},
            ],
            betas=inner.betas,
            eps=inner.eps,
            fused=True,
        )
        self.optimizers: list[torch.optim.Optimizer] = [self.optimizer]
        if self.hidden:
            self.optimizers.append(self._muon())

    def inner_steps(
        self, start: Mapping[str, Tensor], batches: Iterable[Tensor], learning_rates: Sequence[float]
    ) -> list[float]:
        """From θ_local = θ, one step for each batch. Returns their losses.

        The optimizer's moments carry across windows. Steps beyond the last rate repeat it.
        """
        self.begin(start)
        rates = chain(learning_rates, repeat(learning_rates[-1]))
        losses = [self.step(batch, lr) for batch, lr in zip(batches, rates, strict=False)]
        self.drop_gradient()
        return losses

    def begin(self, start: Mapping[str, Tensor]) -> None:
        overwrite(self.params, start)

    def step(self, batch: Tensor, lr: float) -> float:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
        loss = self.backward(batch)
        self._clip_gradient()
        with defer_signals():
            for optimizer in self.optimizers:
                optimizer.step()
        return loss

    def backward(self, batch: Tensor) -> float:
        return backward(self.model, batch, self.micro_batch, self.device_config)

    def drop_gradient(self) -> None:
        self.model.zero_grad()
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def pseudo_gradient(self, start: Mapping[str, Tensor]) -> Params:
        """Δ = θ − θ_local. It takes the place of θ_local, which the next window overwrites anyway."""
        for name, param in self.params.items():
            torch.sub(start[name].to(param.device), param, out=param)
        return self.params

    def compress(self, pseudo_gradient: Params, k: int) -> bytes:
        """e ← βe + Δ; q = Q(top-k(e)); e ← e − q. Returns q. Raises NonFiniteError if training diverged."""
        self.compressor.k = k
        with defer_signals():
            return self.compressor.compress(pseudo_gradient)

    def state(self) -> dict[str, Tensor]:
        """Views of the error feedback and the moments, as `kind/parameter`."""
        state = {f"{ERROR}/{name}": error for name, error in self.compressor.error.items()}
        for name, param in self.stepped.items():
            held = self._optimizer_of(name).state.get(param, {})
            state |= {f"{kind}/{name}": value for kind, value in held.items()}
        return state

    def moments(self, name: str) -> dict[str, tuple[int, ...]]:
        """The shape of each kind that its optimizer keeps for this parameter."""
        shape = tuple(self.params[name].shape)
        return (
            {MOMENTUM: shape} if name in self.hidden else dict(zip(MOMENTS, ((), shape, shape), strict=True))
        )

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Raises ValueError, and changes nothing, unless `state` is of this model."""
        moments = {}
        for name in self.stepped:
            held = {kind: state[key] for kind in (*MOMENTS, MOMENTUM) if (key := f"{kind}/{name}") in state}
            if held and shapes(held) != self.moments(name):
                raise ValueError(f"the optimizer's state for {name} is not whole")
            moments[name] = held
        errors = {key.partition("/")[2]: value for key, value in state.items() if key.startswith(f"{ERROR}/")}
        self.compressor.load_state_dict(errors)
        for name, held in moments.items():
            param = self.stepped[name]
            self._optimizer_of(name).state[param] = {
                k: v.to(param.device, torch.float32, copy=True) for k, v in held.items()
            }

    def reset(self) -> None:
        for optimizer in self.optimizers:
            optimizer.state.clear()
        self.compressor.reset()

    def _optimizer_of(self, name: str) -> torch.optim.Optimizer:
        return self.optimizers[-1] if name in self.hidden else self.optimizer

    def _muon(self) -> Muon:
        inner = self.manifest.inner
        return Muon(self.hidden.values(), inner.momentum, inner.weight_decay, self.device_config)

    def _stepped(self) -> dict[str, nn.Parameter]:
        return dict(self.model.named_parameters())

    def _compressor(self, device: torch.device) -> sparseloco.Compressor:
        outer = self.manifest.outer
        return sparseloco.Compressor(shapes(self.params), outer.k, outer.beta, device=device)

    def _clip_gradient(self) -> None:
        nn.utils.clip_grad_norm_(self.stepped.values(), self.manifest.inner.max_grad_norm)
