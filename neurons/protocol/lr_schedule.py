"""The inner optimizer's learning rate: a linear warm-up, and then a cosine or a stable rate that decays."""

import math

from neurons.protocol.manifest import Manifest


def learning_rate(manifest: Manifest, applied: int, inner_step: int) -> float:
    """It follows the count of applied outer steps, so an empty window does not use up the schedule."""
    inner = manifest.inner
    step = applied * inner.steps + inner_step
    if inner.schedule == "wsd":
        # An amendment that lowers H can stretch the warm-up into the decay, so the lesser counts.
        warmed = (step + 1) / max(inner.warmup_steps, 1)
        return inner.lr * min(warmed, _stable_then_linear(manifest, applied + inner_step / inner.steps))
    if step < inner.warmup_steps:
        return inner.lr * (step + 1) / inner.warmup_steps
    progress = (step - inner.warmup_steps) / max(manifest.outer.steps * inner.steps - inner.warmup_steps, 1)
    cosine = (1 + math.cos(math.pi * min(progress, 1.0))) / 2
    return inner.lr * (inner.final_lr_share + (1 - inner.final_lr_share) * cosine)


def window_rates(manifest: Manifest, applied: int) -> list[float]:
    """The rate of each of a window's H inner steps."""
    return [learning_rate(manifest, applied, step) for step in range(manifest.inner.steps)]


def _stable_then_linear(manifest: Manifest, applied: float) -> float:
    start = manifest.inner.decay_from(manifest.outer.steps)
    if start is None or applied <= start:
        return 1.0
    progress = min((applied - start) / (manifest.outer.steps - start), 1.0)
    return 1 - (1 - manifest.inner.final_lr_share) * progress
