"""The screen's measurement: how steeply the loss on random data falls along what an update would apply.

The outer step clips each tensor to the median norm. Unclipped, a few swollen and honest tensors could carry
an update through the screen, and its reversed ones would then be applied in full.
"""

import math
from collections.abc import Sequence
from statistics import median_low

from gauntlet import loss_score
from neurons.protocol.manifest import Manifest
from neurons.training.evaluator import Gradient
from sparseloco import Payload


class Screen:
    def __init__(self, gradient: Gradient, manifest: Manifest, yardsticks: Sequence[Payload]) -> None:
        """`yardsticks` stand in for the gather set in the clip; `selection.yardsticks` names them."""
        self.gradient = gradient
        self.limits: dict[str, float] = {}  # on each tensor's norm
        if manifest.policy.screens_after_clip and manifest.outer.clip and yardsticks:
            for name in yardsticks[0].norms:
                self.limits[name] = median_low(update.norms[name] for update in yardsticks)

    def slope(self, update: Payload) -> float:
        if not self.limits:
            return loss_score.slope(self.gradient, update)
        clipped = _Clipped(update, self.limits)
        return loss_score.slope(self._dot, clipped)

    def _dot(self, clipped: "_Clipped") -> float:
        dots = self.gradient.dots(clipped.update)
        return math.fsum(clipped.factors[name] * dot for name, dot in dots.items())


class _Clipped:
    def __init__(self, update: Payload, limits: dict[str, float]) -> None:
        self.update = update
        self.factors = {
            name: limits[name] / n if n > limits[name] else 1.0 for name, n in update.norms.items()
        }
        self.norm = math.hypot(*(self.factors[name] * n for name, n in update.norms.items()))
