"""The Triton kernels equal the reference, bit for bit.

These cases run on a GPU if there is one. `test_triton` runs them again in Triton's interpreter, on the CPU.
"""

import importlib.util
import mmap
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import sparseloco
from sparseloco import aggregate, backends, reference
from tests.sparseloco.inputs import KINDS, bits, tensors

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
if not (INTERPRETED or torch.cuda.is_available()):
    pytest.skip("there is no GPU; these cases still run in Triton's interpreter", allow_module_level=True)

from sparseloco import cuda  # noqa: E402

DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
# A fallback would compare the reference with itself.
pytestmark = pytest.mark.filterwarnings("error::sparseloco.backends.KernelFallbackWarning")


@pytest.fixture(autouse=True)
def kernels_in_use():
    assert backends.choose("triton", DEVICE) is cuda


def moved(values):
    return {name: tensor.to(DEVICE, copy=True) for name, tensor in values.items()}


def fetched(values):
    return bits({name: tensor.cpu() for name, tensor in values.items()})


def compress_alike(rounds, k, beta=0.95):
    shapes = {name: tensor.shape for name, tensor in rounds[0].items()}
    ours = sparseloco.Compressor(shapes, k, beta, device=DEVICE, backend="triton")
    theirs, payloads = sparseloco.Compressor(shapes, k, beta, backend="reference"), []
    for deltas in rounds:
        payloads.append(theirs.compress(deltas))
        assert ours.compress(moved(deltas)) == payloads[-1]
        assert fetched(ours.error) == bits(theirs.error)
    return payloads


def step_alike(params, payloads, lr, **options):
    ours = moved(params)
    sparseloco.apply(ours, payloads, lr, backend="triton", **options)
    sparseloco.apply(params, payloads, lr, backend="reference", **options)
    assert fetched(ours) == bits(params)


@pytest.mark.parametrize("kind", KINDS)
def test_hard_values_in_both_types(kind):
    shapes = {"w": (70, 48)}
    compress_alike([tensors(shapes, 0, kind, torch.bfloat16), tensors(shapes, 1, kind)], 64)


@pytest.mark.parametrize(("k", "beta"), [(1, 1.0), (129, 0.0), (4095, 0.95), (4096, 0.5)])
def test_any_k_and_beta(k, beta):
    shapes = {"w": (4100,)}
    compress_alike([tensors(shapes, 0, "ties"), tensors(shapes, 1)], k, beta)


def test_ragged_shapes():
    shapes = {"a": (65, 67), "b": (), "c": (0, 3), "d": (2, 3, 80), "e": (66, 1), "f": (4096 + 80,)}
    payloads = compress_alike([tensors(shapes, 0)], 100)
    step_alike(tensors(shapes, 1), payloads, 0.7)


def test_values_on_either_side_of_the_least_level():
    least = np.float32(2.0**-64)
    values = torch.tensor(
        [np.nextafter(least, np.float32(0)), least, -least, np.nextafter(least, np.float32(1))]
    )
    for k, sent in (4096, 3), (2048, 2):
        [payload] = compress_alike([{"w": values}], k)
        assert sparseloco.Payload(payload, sparseloco.Layout({"w": (4,)})).count == sent


def test_magnitudes_from_the_least_level_to_the_largest_delta():
    compress_alike([{"w": 2.0 ** torch.arange(-70.0, 101.0)}], 4096)


def test_a_model_with_no_values():
    compress_alike([{"w": torch.zeros(0, 5)}], 64)


@pytest.mark.parametrize(
    ("mean", "clip", "lr", "kind", "dtype"),
    [
        ("all", False, 1.0, "normal", torch.float32),
        ("all", True, -0.3, "zeros", torch.float32),
        ("all", False, 1e-40, "subnormal", torch.float32),
        ("senders", False, 0.7, "normal", torch.bfloat16),
        ("between", True, 0.7, "zeros", torch.float32),
    ],
)
def test_same_step(mean, clip, lr, kind, dtype):
    shapes = {"w": (30, 70)}
    senders = [(700, "normal"), (1, "heavy tails"), (64, "zeros"), (1500, "ties"), (900, "constant")]
    payloads = [
        sparseloco.Compressor(shapes, k).compress(tensors(shapes, seed, sent))
        for seed, (k, sent) in enumerate(senders)
    ]
    params = {"w": -tensors(shapes, 9, kind, dtype)["w"]}  # zeros with a sign to keep or to lose
    step_alike(params, payloads, lr, clip=clip, mean=mean)


def test_many_segments_in_several_launches(monkeypatch):
    shapes = {"a": (3,), "w": (4100, 128)}
    layout = sparseloco.Layout(shapes)
    monkeypatch.setattr(cuda.runs, "LEAST_BUDGET", 2**16)
    assert [len(run.segments) for run in cuda.runs.split(layout.segments, [64], 2**16 // 6)] == [1, 2, 1]
    rounds = [tensors(shapes, seed) for seed in range(2)]
    payloads = [sparseloco.Compressor(shapes, 128).compress(rounds[1])]
    rounds[0]["w"][64:4032] = 0  # the interpreter is quick on empty tiles
    payloads += compress_alike(rounds[:1], 64)
    step_alike(tensors(shapes, 2), payloads, 0.7, clip=True)


def test_one_segment_at_a_time_and_at_an_odd_address():
    layout = sparseloco.Layout({"a": (1,), "w": (16, 80)})
    segment, delta = layout.segments[1], tensors({"w": (1281,)})["w"]
    ours, theirs = torch.zeros(1281, device=DEVICE)[1:], torch.zeros(1280)
    coded = cuda.compress(ours, delta.to(DEVICE)[1:], segment, 64, 0.9)
    assert coded == reference.compress(theirs, delta[1:], segment, 64, 0.9)
    updates = aggregate.checked(
        [sparseloco.Compressor(layout.shapes).compress(tensors(layout.shapes))], layout, "triton"
    )
    step = segment, 1, [updates[0].frame], aggregate.tables(updates, layout, False)[1], np.ones(2, np.float32)
    cuda.aggregate(ours, *step)
    reference.aggregate(theirs, *step)
    assert fetched({"w": ours}) == bits({"w": theirs})
    assert cuda.within(ours, 100.0) and not cuda.within(ours, 0.1)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -(2.0**101)])
def test_a_bad_delta_is_named_and_changes_nothing(bad):
    shapes = {"a": (0,), "b": (5,), "c": (9, 9)}
    compressor, deltas = sparseloco.Compressor(shapes, device=DEVICE, backend="triton"), tensors(shapes)
    deltas["c"] = deltas["c"].bfloat16()
    deltas["c"][4, 4] = bad
    with pytest.raises(sparseloco.NonFiniteError, match="'c'"):
        compressor.compress(moved(deltas))
    assert not any(tensor.any() for tensor in compressor.error.values())


@pytest.mark.skipif(not INTERPRETED, reason="it maps a sparse file, which a GPU cannot read")
def test_offsets_beyond_32_bits(tmp_path):
    """The first tile of a matrix of 2^32 values, of which only that tile is ever in memory."""
    cols, shapes = 2**26, {"w": (64, 64)}
    with (tmp_path / "matrix").open("w+b") as file:
        file.truncate(4 * 64 * cols)
        matrix = np.frombuffer(mmap.mmap(file.fileno(), 0), np.float32).reshape(64, cols)
    matrix[:, :64] = tensors(shapes)["w"].numpy()
    start, launch = torch.from_numpy(matrix[0, :1]), cuda.device.launch
    theirs = sparseloco.Compressor(shapes, beta=0)
    payload = sparseloco.Payload(theirs.compress(tensors(shapes)), theirs.layout)

    values, entries, summary = torch.zeros(64), torch.zeros(64).short(), torch.zeros(3).int()
    launch(
        cuda.selection.select,
        1,
        start,
        start.view(torch.int32),
        values,
        entries,
        2**32,
        cols,
        64,
        64,
        0,
        True,
    )
    launch(cuda.selection.quantize, 1, start, values, entries, summary, cols, 64, 1, 1)
    assert np.array_equal(matrix[:, :64], theirs.error["w"])

    table = torch.from_numpy(aggregate.tables([payload], theirs.layout, False))
    inputs = entries, torch.tensor([0, 64]), table, torch.ones(2), torch.zeros(4096), summary
    launch(cuda.stepping.step, 1, start, *inputs, 2**32, cols, 1, 1, 1, 0, True)
    sparseloco.apply(theirs.error, [payload])
    assert np.array_equal(matrix[:, :64], theirs.error["w"])


BREAKS = {
    "a tie is lost": ("selection", "ties_C < room", "ties_C + 1 < room", "the payload differs"),
    "subnormals are flushed": (
        "selection",
        "offset_C, value_C, real_C",
        "offset_C, tl.where(tl.abs(value_C) < 1.2e-38, value_C * 0, value_C), real_C",
        "the error feedback differs",
    ),
    "the step rounds once, as a fused multiply-add does": (
        "stepping",
        "change_C = tl.load(totals + position_C)",
        "change_C = tl.load(totals + position_C).to(tl.float64)",
        "the stepped parameters differ",
    ),
    "it does not compile": ("selection", "tl.program_id", "tl.no_such_thing", "no_such_thing"),
}


@pytest.mark.parametrize("fault", BREAKS)
def test_a_broken_kernel_gives_one_warning_and_the_right_bits(fault, tmp_path, monkeypatch, unchecked):
    name, correct, broken, reason = BREAKS[fault]
    (tmp_path / "broken.py").write_text(
        Path(getattr(cuda, name).__file__).read_text().replace(correct, broken)
    )
    spec = importlib.util.spec_from_file_location("broken", tmp_path / "broken.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setattr(cuda, name, module)

    shapes = {"w": (70, 48)}
    with pytest.warns(backends.KernelFallbackWarning, match=reason) as caught:
        step_alike(tensors(shapes), compress_alike([tensors(shapes, kind="ties")], 64), 0.7)
    assert [warning.category for warning in caught].count(backends.KernelFallbackWarning) == 1
    assert backends.choose("triton", DEVICE) is reference
