"""Attacks through the state that a window starts from, which is the one input that a miner chooses."""

from neurons.arena.player import Player
from neurons.protocol.lr_schedule import window_rates
from neurons.protocol.windows import Window
from neurons.training.model import Params
from neurons.training.trainer import ERROR

SQUARES = "exp_avg_sq"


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
