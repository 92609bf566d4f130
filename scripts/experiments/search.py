"""Tuning. Every method gets the same search, with the same number of trials."""

import math
from collections.abc import Awaitable, Callable, Sequence
from itertools import cycle

from scripts.experiments.trial import Outcome, Trial

Run = Callable[[Trial], Awaitable[Outcome]]


async def search(
    run: Run, start: Trial, knobs: Sequence[str], budget: int, down: bool = False
) -> list[Outcome]:
    """Doubles or halves one setting at a time. After a loss it turns; between two losses it steps finer."""

    def moved(trial: Trial, knob: str, octaves: float) -> Trial:
        """Counted from the start, so that rounding cannot make two trials of one."""
        first = getattr(start, knob)
        so_far = round(1024 * math.log2(getattr(trial, knob) / first)) / 1024
        return trial.but(**{knob: float(f"{first * 2 ** (so_far + octaves):.6g}")})

    tried = {start: await run(start)}
    octaves = dict.fromkeys(knobs, -1.0 if down else 1.0)
    for knob in cycle(knobs):
        if len(tried) >= budget:
            break
        here = best(list(tried.values()))
        while moved(here.trial, knob, octaves[knob]) in tried:
            octaves[knob] /= -2 if moved(here.trial, knob, -octaves[knob]) in tried else -1
        trial = moved(here.trial, knob, octaves[knob])
        tried[trial] = await run(trial)
        if tried[trial].tuning_loss >= here.tuning_loss:
            octaves[knob] *= -1
    return list(tried.values())


def best(outcomes: Sequence[Outcome]) -> Outcome:
    return min(outcomes, key=lambda outcome: outcome.tuning_loss)
