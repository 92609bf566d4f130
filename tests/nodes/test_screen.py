"""The screen's slope, against what the outer step applies."""

import pytest
import torch

import sparseloco
from gauntlet import selection
from gauntlet.policies import LATEST
from neurons.training.distributed.rank_group import ALONE
from neurons.training.evaluator import Gradient
from neurons.validation.screen import Screen
from scripts.bench_replay import signed_manifest

SHAPES = dict.fromkeys("abc", (64, 64))
LAYOUT = sparseloco.Layout(SHAPES)
GRADS = {name: torch.randn(64, 64, generator=torch.Generator().manual_seed(ord(name))) for name in SHAPES}


def update(**factors):
    dense = {name: factors.get(name, 1.0) * grad for name, grad in GRADS.items()}
    return sparseloco.Payload(sparseloco.Compressor(SHAPES, 64).compress(dense), LAYOUT)


def screen(policy, yardsticks):
    gradient = Gradient(GRADS, ALONE, ALONE.shards(SHAPES))
    return Screen(gradient, signed_manifest(3, LATEST[policy], 0).doc, yardsticks)


def test_a_swollen_tensor_carries_reversed_ones_through_only_under_the_papers_rule():
    honest, masked = update(), update(a=10.0, b=-1.0, c=-1.0)
    assert screen("paper", [honest, honest, masked]).slope(masked) > 0
    assert screen("hardened", [honest, honest, masked]).slope(masked) < 0


def test_the_slope_is_that_of_the_update_which_the_outer_step_applies():
    honest, masked = update(), update(a=10.0, b=-0.5)

    def applied(*updates):
        params = {name: torch.zeros(shape) for name, shape in SHAPES.items()}
        sparseloco.apply(params, updates, lr=-len(updates), clip=True)
        return torch.cat([param.flatten() for param in params.values()])

    clipped = applied(honest, honest, masked) - applied(honest, honest)
    slope = torch.cat([grad.flatten() for grad in GRADS.values()]) @ clipped / clipped.norm()
    assert screen("hardened", [honest, honest, masked]).slope(masked) == pytest.approx(float(slope), rel=1e-4)


def test_the_yardsticks_stay_as_more_are_screened():
    assert (
        selection.yardsticks("abcde", {"a", "c"}, 2)
        == selection.yardsticks("abcde", set("acde"), 2)
        == ["a", "c"]
    )
