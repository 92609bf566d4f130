"""A short `make poison`: one case that the screen must stop, and one that is left to the clip."""

import pytest

from scripts.poison import POISONERS, TARGET, play

WINDOWS = 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("poison", "defence", "gathered"),
    [("reversed", "default", 0), ("huge_norm", "clip", POISONERS * WINDOWS)],
)
def test_three_poisoners_in_ten_leave_the_loss_within_the_target(poison, defence, gathered):
    alone, poisoned = (play(each, defence, WINDOWS, seed=0) for each in (None, poison))
    assert alone.loss < (1 - 3 * TARGET) * alone.first_loss
    assert (poisoned.sent, poisoned.gathered) == (POISONERS * WINDOWS, gathered)
    assert poisoned.loss <= (1 + TARGET) * alone.loss
