import math

import pytest
import torch

import sparseloco
from tests.sparseloco.inputs import BACKENDS, bits, tensors

SHAPES = {"matrix": (100, 130), "vector": (5000,), "experts": (3, 40, 64), "scalar": (), "empty": (0, 8)}


def round_trip(delta, k=64):
    shapes = {"w": tuple(delta.shape)}
    return sparseloco.decompress(sparseloco.Compressor(shapes, k).compress({"w": delta}), shapes)["w"]


@pytest.mark.parametrize(
    "shape", [(128, 192), (100, 130), (1, 200), (200, 1), (3, 40, 70), (9000,), (5,), ()]
)
def test_each_tile_sends_its_largest_values_in_proportion(shape):
    delta = tensors({"w": shape})["w"]
    sent = round_trip(delta)

    def tiles(x):
        if x.ndim < 2:
            return x.reshape(-1).split(4096)
        return [tile.flatten() for band in x.flatten(0, -2).split(64) for tile in band.split(64, dim=1)]

    for wanted, got in zip(tiles(delta), tiles(sent), strict=True):
        largest = wanted.abs().topk(math.ceil(64 * len(wanted) / 4096)).indices
        assert got.nonzero().flatten().tolist() == sorted(largest.tolist())
        assert torch.equal(got[largest].sign(), wanted[largest].sign())
    assert len(sent[sent != 0].abs().unique()) <= 2


def test_the_levels_are_the_means_of_the_two_groups():
    sent = round_trip(torch.tensor([1.0, -3.0, 2.0, -10.0, 12.0]), k=4096)
    assert sent.tolist() == [2.0, -2.0, 2.0, -11.0, 11.0]


def test_a_tie_goes_to_the_earlier_value():
    assert round_trip(torch.full((4096,), 0.25), k=3).tolist() == [0.25] * 3 + [0.0] * 4093


def test_rows_that_nobody_trained_stay_untouched():
    delta = torch.zeros(256, 64)
    delta[70, :5] = torch.arange(1.0, 6.0)
    assert torch.equal(round_trip(delta) != 0, delta != 0)


def test_error_feedback_follows_the_paper():
    compressor = sparseloco.Compressor(SHAPES, beta=0.9)
    error = tensors(SHAPES, kind="zeros")
    for seed in range(4):
        deltas = tensors(SHAPES, seed)
        sent = sparseloco.decompress(compressor.compress(deltas), SHAPES)
        error = {name: 0.9 * error[name] + deltas[name] - sent[name] for name in SHAPES}
        assert bits(compressor.error) == bits(error)


def test_what_was_held_back_is_sent_later():
    shapes = {"w": (64, 64)}
    compressor, delta = sparseloco.Compressor(shapes, k=256, beta=1.0), tensors(shapes)
    payloads = [compressor.compress(delta if i == 0 else tensors(shapes, kind="zeros")) for i in range(60)]
    total = sum(sparseloco.decompress(payload, shapes)["w"] for payload in payloads)
    assert torch.allclose(total, delta["w"], atol=0.01)


def test_the_form_of_the_input_does_not_change_the_bytes():
    deltas = tensors(SHAPES, dtype=torch.bfloat16)
    before = bits(deltas)
    forms = [
        deltas,
        {name: delta.float() for name, delta in deltas.items()},
        {name: delta.double().requires_grad_() for name, delta in reversed(deltas.items())},
        {
            **deltas,
            "matrix": deltas["matrix"].T.contiguous().T,
            "vector": deltas["vector"].repeat_interleave(2)[::2],
        },
    ]
    assert len({sparseloco.Compressor(SHAPES).compress(form) for form in forms}) == 1
    assert bits(deltas) == before


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf, 3e38])
def test_a_non_finite_delta_is_refused_and_the_error_feedback_kept(backend, dtype, poison):
    compressor = sparseloco.Compressor(SHAPES, backend=backend)
    compressor.compress(tensors(SHAPES))
    before, deltas = bits(compressor.error), tensors(SHAPES, 1, dtype=dtype)
    deltas["vector"][-1] = poison  # the last value of the last tensor
    with pytest.raises(sparseloco.NonFiniteError, match="'vector' is not finite"):
        compressor.compress(deltas)
    assert bits(compressor.error) == before


@pytest.mark.parametrize(
    ("deltas", "message"),
    [
        ({}, "'w' is missing"),
        ({"w": torch.ones(4), "x": torch.ones(1)}, "'x' is unknown"),
        ({"w": torch.ones(2, 2)}, r"shape \(2, 2\), not \(4,\)"),
        ({"w": torch.ones(4, dtype=torch.int32)}, "not floating point"),
        ({"w": torch.ones(4).numpy()}, "not a dense torch tensor"),
        ({"w": torch.ones(4).to_sparse()}, "not a dense torch tensor"),
    ],
)
def test_wrong_deltas_are_named(deltas, message):
    with pytest.raises(ValueError, match=message):
        sparseloco.Compressor({"w": (4,)}).compress(deltas)


@pytest.mark.parametrize("bad", [{"k": 0}, {"k": 4097}, {"k": 1.5}, {"beta": math.nan}, {"backend": "fast"}])
def test_wrong_settings_are_named(bad):
    with pytest.raises(ValueError, match=f"^{next(iter(bad))} is"):
        sparseloco.Compressor(SHAPES, **bad)


def test_saved_state_resumes_exactly_and_reset_forgets():
    first, second = sparseloco.Compressor(SHAPES), sparseloco.Compressor(SHAPES)
    opening = first.compress(tensors(SHAPES))
    state = first.state_dict()
    expected = first.compress(tensors(SHAPES, 1))
    second.load_state_dict(state)
    assert second.compress(tensors(SHAPES, 1)) == expected
    second.reset()
    assert second.compress(tensors(SHAPES)) == opening


def test_a_value_costs_at_most_9_6_bits():
    shapes = {"w": (1024, 1024)}
    payload = sparseloco.Compressor(shapes).compress(tensors(shapes))
    assert 8 * len(payload) / (256 * 64) <= 9.6


def test_any_state_that_it_can_reach_loads_again():
    compressor, huge = sparseloco.Compressor({"w": (4,)}), {"w": torch.full((4,), 1e30)}
    compressor.compress(huge)
    compressor.compress(huge)
    compressor.load_state_dict(compressor.state_dict())
    assert compressor.error["w"].tolist() == pytest.approx([1.95e30] * 4)
