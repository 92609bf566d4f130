import pickle

import pytest
import torch

import sparseloco
from tests.sparseloco.inputs import bits, tensors

SHAPES = {"matrix": (100, 130), "vector": (5000,), "scalar": ()}
PAYLOADS = [sparseloco.Compressor(SHAPES, k=512).compress(tensors(SHAPES, seed)) for seed in range(5)]


def payload_of(**values):
    deltas = {name: torch.tensor(value) for name, value in values.items()}
    return sparseloco.Compressor({name: d.shape for name, d in deltas.items()}, k=4096).compress(deltas)


def test_the_step_is_the_sum_in_order_scaled_once():
    params = tensors(SHAPES, 9)
    dense = [sparseloco.decompress(payload, SHAPES) for payload in PAYLOADS]
    expected = {name: params[name] - sum(d[name] for d in dense) * (0.7 / 5) for name in SHAPES}
    sparseloco.apply(params, PAYLOADS, lr=0.7)
    assert bits(params) == bits(expected)


@pytest.mark.parametrize(
    ("mean", "expected"),
    [("all", [-3.0, -1.0, 0.0]), ("senders", [-3.0, -2.0, 0.0]), ("between", [-3.0, -(2**0.5), 0.0])],
)
def test_the_three_means(mean, expected):
    params = {"w": torch.zeros(3)}
    sparseloco.apply(params, [payload_of(w=[2.0, 2.0, 0.0]), payload_of(w=[4.0, 0.0, 0.0])], mean=mean)
    assert params["w"].tolist() == torch.tensor(expected).tolist()


def test_clipping_is_per_tensor_to_the_median_and_only_when_asked():
    payloads = [payload_of(a=[a], b=[b]) for a, b in [(1.0, 3.0), (2.0, 6.0), (-1024.0, 3.0)]]
    clipped, plain = ({"a": torch.zeros(1), "b": torch.zeros(1)} for _ in range(2))
    sparseloco.apply(clipped, payloads, lr=3.0, clip=True)
    sparseloco.apply(plain, payloads, lr=3.0)
    assert (clipped["a"].item(), clipped["b"].item()) == (-(1 + 2 - 2), -(3 + 3 + 3))
    assert (plain["a"].item(), plain["b"].item()) == (1021, -12)


def test_norms_come_from_the_codes_alone():
    payload = sparseloco.Payload(PAYLOADS[0], sparseloco.Layout(SHAPES))
    dense = sparseloco.decompress(PAYLOADS[0], SHAPES)
    assert payload.norms == pytest.approx({name: d.double().norm().item() for name, d in dense.items()})
    assert payload.norm == pytest.approx(
        torch.cat([d.flatten() for d in dense.values()]).double().norm().item()
    )
    assert payload.count == sum(int(d.count_nonzero()) for d in dense.values())


def test_parameters_of_any_form_are_stepped_in_place():
    plain, odd = tensors(SHAPES, 9), dict(reversed(tensors(SHAPES, 9).items()))
    odd["matrix"] = odd["matrix"].T.contiguous().T
    odd["vector"] = torch.nn.Parameter(odd["vector"])
    stale = (odd["vector"] ** 2).sum()
    sparseloco.apply(plain, PAYLOADS)
    sparseloco.apply(odd, (bytearray(payload) for payload in PAYLOADS))
    assert bits(odd) == bits(plain) != bits(tensors(SHAPES, 9))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_pickled_payload_steps_from_its_own_bytes():
    payload = sparseloco.Payload(PAYLOADS[0], sparseloco.Layout(SHAPES))
    first, second = tensors(SHAPES), tensors(SHAPES)
    sparseloco.apply(first, [payload])
    copy = pickle.loads(pickle.dumps(payload))  # noqa: S301 (our own bytes)
    assert copy.frame.handles != payload.frame.handles
    sparseloco.apply(second, [copy])
    assert bits(second) == bits(first)


def test_no_payloads_change_nothing():
    params = tensors(SHAPES)
    sparseloco.apply(params, [])
    assert bits(params) == bits(tensors(SHAPES))


def test_tied_tensors_are_refused_rather_than_stepped_twice():
    tied = torch.zeros(1)
    with pytest.raises(ValueError, match="'a' and 'b' are one tensor"):
        sparseloco.apply({"a": tied, "b": tied}, [payload_of(a=[1.0], b=[1.0])])


def test_the_model_hash_sees_one_bit_and_the_names_but_not_their_order():
    params = tensors(SHAPES)
    digest = sparseloco.model_hash(params)
    assert sparseloco.model_hash(dict(reversed(params.items()))) == digest
    assert sparseloco.model_hash({name + "2": param for name, param in params.items()}) != digest
    params["vector"].view(torch.int32)[-1] ^= 1
    assert sparseloco.model_hash(params) != digest


@pytest.mark.parametrize(
    ("vector", "lr", "message"),
    [
        (torch.zeros(1).expand(5000), 1.0, "is expanded"),
        (torch.zeros(5000, dtype=torch.float64), 1.0, "use float32"),
        (torch.zeros(5000), 1e39, "lr is"),
        (torch.zeros(5000), float("nan"), "lr is"),
    ],
)
def test_a_step_that_cannot_be_whole_is_not_begun(vector, lr, message):
    params = {**tensors(SHAPES, kind="zeros"), "vector": vector}
    with pytest.raises(ValueError, match=message):
        sparseloco.apply(params, PAYLOADS, lr)
    assert not any(param.any() for param in params.values())
