"""Attacks through the state that a window starts from, which is the one input that a miner chooses."""

from typing import Any

import torch
from torch import Tensor

from neurons.arena.player import Player
from neurons.protocol.lr_schedule import window_rates
from neurons.protocol.windows import Window
from neurons.training.model import Params
from neurons.training.trainer import ERROR

SQUARES = "exp_avg_sq"
MOST_MOMENTUM = 1.16  # times the root of the squares, which is what a loaded state may have
PLANTED_STEPS = 1000  # MOST_MOMENTUM is allowed only in a state that counts many steps.


class Numb(Player, name="numb"):
    """Plants second moments so large that data barely matters, and then takes only its last step on data.

    It takes the other steps on a gradient of zero, and lives on the error feedback of its first window.
    """

    swelling = 1e8  # of the second moments, so that steps are a ten-thousandth of their size
    share = 1 / 8  # of its steps, which it takes on data
    is_planted = False

    def train(self, window: Window) -> bytes | None:
        if not self.is_planted:
            return super().train(window)
        theta, batches = self.global_model.params, list(self.batches(window))
        rates = window_rates(self.manifest, self.global_model.head.applied)
        skipped = len(batches) - max(round(self.share * len(batches)), 1)
        if skipped < 0:
            return None
        self.trainer.begin(theta)
        for lr in rates[:skipped]:
            self.trainer.step_without_data(lr)
        losses = [self.trainer.step(batches[step], rates[step]) for step in range(skipped, len(batches))]
        self.losses = [sum(losses) / len(losses)] * skipped + losses
        return self.trainer.compress(self.trainer.pseudo_gradient(theta), self.manifest.outer.k)

    def carry(self, state: Params, window: Window) -> Params:
        if self.is_planted:
            return state
        self.is_planted = True
        return _scaled(state, SQUARES, self.swelling)


class NumbShaver(Numb, name="numb_shaver"):
    """From the same state, leaves out only its first eighth, which the final momentum shows least."""

    share = 7 / 8


class Blinder(Player, name="blinder"):
    """Plants momentum that makes the model ignore its input, and then takes its steps on token counts.

    Two hotkeys take turns, since any start is allowed after a missed window.
    """

    hotkeys = 2
    real_steps = 5  # in which the momentum does its work

    def train(self, window: Window) -> bytes | None:
        batches = list(self.batches(window))
        if window.number % 2 != self.team.index(self) or not batches:
            return None
        trainer, theta = self.trainer, self.global_model.params
        rates = window_rates(self.manifest, self.global_model.head.applied)
        self.plant(batches[0], rates)
        self.losses = trainer.inner_steps(theta, batches[: self.real_steps], rates)
        for batch, lr in list(zip(batches, rates, strict=False))[self.real_steps :]:
            self.losses.append(self.backward_on_counts(batch))
            trainer.follow_gradient(lr)
        trainer.drop_gradient()
        return trainer.compress(trainer.pseudo_gradient(theta), self.manifest.outer.k)

    def plant(self, batch: Tensor, rates: list[float]) -> None:
        """Its momentum adds one direction to every layer, and its error feedback hides that."""
        trainer, theta = self.trainer, self.global_model.params
        model: Any = trainer.model
        inputs: list[Tensor] = []
        trainer.begin(theta)
        with model.model.layers[-1].mlp.register_forward_pre_hook(lambda _, x: inputs.append(x[0].detach())):
            trainer.backward(batch)
        direction = torch.cat(inputs).mean(dim=(0, 1)).sign()
        state = {key: torch.zeros(shape) for key, shape in trainer.state_shapes().items()}
        for name, param in trainer.stepped.items():
            if param.grad is not None and f"{SQUARES}/{name}" in state:
                size = param.grad.square().mean().sqrt() / max(self._gradient_norm(), 1.0)
                state[f"{SQUARES}/{name}"] += size.square()
                state[f"step/{name}"] += PLANTED_STEPS
                if any(layer in name for layer in ("embed_tokens", "gate_proj", "up_proj", "v_proj")):
                    state[f"exp_avg/{name}"] -= MOST_MOMENTUM * size * direction
                elif any(layer in name for layer in ("down_proj", "o_proj")):
                    state[f"exp_avg/{name}"] -= MOST_MOMENTUM * size * direction[:, None]
        trainer.restore(state)
        for lr in rates:
            trainer.step_without_data(lr)
        for name, push in trainer.pseudo_gradient(theta).items():
            state[f"{ERROR}/{name}"] = -push / self.manifest.outer.beta
        trainer.restore(state)
        self.states.save(())

    def backward_on_counts(self, batch: Tensor) -> float:
        """The hidden states of a few tokens stand for those of all."""
        model: Any = self.trainer.model
        self.trainer.drop_gradient()
        hidden = model.model(input_ids=batch[:1, :8], use_cache=False).last_hidden_state[0, 2:].mean(dim=0)
        loss = -model.lm_head(hidden).log_softmax(dim=0)[batch[:, 1:]].mean()
        loss.backward()
        return float(loss.detach())

    def _gradient_norm(self) -> float:
        grads = [param.grad for param in self.trainer.stepped.values() if param.grad is not None]
        return float(torch.nn.utils.get_total_norm(grads))


class FreshStart(Player, name="fresh_start"):
    """Trains in full, but declares a fresh start in every window, and so keeps no error feedback."""

    def train(self, window: Window) -> bytes | None:
        self.states.reset()
        return super().train(window)


class TunedState(Player, name="tuned_state"):
    """Trains in full, but drops a fifth of its error feedback after each window, for a better rating."""

    def carry(self, state: Params, window: Window) -> Params:
        return _scaled(state, ERROR, 0.8)


def _scaled(state: Params, kind: str, factor: float) -> Params:
    return {key: factor * value if key.startswith(f"{kind}/") else value for key, value in state.items()}
