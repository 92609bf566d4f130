"""The kernels equal the reference, bit for bit."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sparseloco
from sparseloco import backends, kernels, rice
from sparseloco.kernels import decoding, encoding
from tests.sparseloco.inputs import BACKENDS, KINDS, bits, ks, shapes, tensors

dtypes = st.sampled_from([torch.float32, torch.bfloat16])


def test_the_kernels_are_the_default_on_the_cpu():
    assert backends.choose("auto") is kernels


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=25)
@given(shapes, ks, st.sampled_from([0.0, 0.95, 1.0]), dtypes, st.integers(0, 999))
def test_same_bytes_and_error_feedback(kind, shapes, k, beta, dtype, seed):
    fused, reference = (sparseloco.Compressor(shapes, k, beta, backend=name) for name in BACKENDS)
    for step in range(3):
        deltas = tensors(shapes, seed + step, kind, dtype)
        payload = fused.compress(deltas)
        assert payload == reference.compress(deltas)
        assert bits(fused.error) == bits(reference.error)
        assert len(payload) <= sparseloco.max_payload_bytes(fused.layout, k)
        first, second = (sparseloco.decompress(payload, shapes, backend=name) for name in BACKENDS)
        assert bits(first) == bits(second)


@settings(max_examples=150)
@given(
    shapes,
    st.lists(st.tuples(ks, st.sampled_from(list(KINDS))), min_size=1, max_size=6),
    st.sampled_from([1.0, 0.7, -0.3, 0.0]),
    st.booleans(),
    st.sampled_from(["all", "senders", "between"]),
    dtypes,
)
def test_same_step(shapes, senders, lr, clip, mean, dtype):
    payloads = [
        sparseloco.Compressor(shapes, k).compress(tensors(shapes, seed, kind))
        for seed, (k, kind) in enumerate(senders)
    ]
    results = []
    for name in BACKENDS:
        params = tensors(shapes, 99, dtype=dtype)
        sparseloco.apply(params, payloads, lr, clip=clip, mean=mean, backend=name)
        results.append(bits(params))
    assert results[0] == results[1]


@pytest.mark.parametrize("rice_bits", range(20))
def test_same_code_at_every_width_and_length(rice_bits):
    rng = np.random.default_rng(rice_bits)
    for count in [*range(1, 42), 100, 200]:
        gaps = rng.integers(0, 2 << rice_bits, count)
        gaps[rng.integers(count)] = rng.choice([7, 8, 64, 70]) << rice_bits  # bytes and words with no one
        position, code = np.cumsum(gaps + 1) - 1, rng.integers(0, 4, count)
        body = encoding.encode(position, code, rice_bits).tobytes()
        assert body == rice.encode(position, code, rice_bits)
        for dtype in np.int32, np.int64:
            entries = np.empty(count, dtype)
            assert decoding.decode(np.frombuffer(body, np.uint8), rice_bits, entries)
            assert entries.tolist() == (position << 2 | code).tolist()


def test_the_kernels_for_huge_segments_give_the_same_step(monkeypatch):
    shapes = {"w": (130, 200)}
    payloads = [sparseloco.Compressor(shapes).compress(tensors(shapes, seed)) for seed in range(3)]
    narrow, wide = tensors(shapes), tensors(shapes)
    sparseloco.apply(narrow, payloads, clip=True)
    monkeypatch.setattr(kernels, "NARROW", 0)
    sparseloco.apply(wide, payloads, clip=True)
    assert bits(wide) == bits(narrow)


def test_any_thread_count_and_backend_agree_across_many_segments(threads):
    shapes = {"embedding": (5027, 200), "wide": (130, 4200), "vector": (600_001,)}
    outcomes = set()
    for count, backend in [(1, "fused"), (2, "fused"), (5, "fused"), (2, "reference")]:
        threads(count)
        compressor = sparseloco.Compressor(shapes, backend=backend)
        payloads = [compressor.compress(tensors(shapes, seed)) for seed in range(3)]
        params = tensors(shapes, 7)
        sparseloco.apply(params, payloads, 0.7, clip=True, backend=backend)
        outcomes.add((*payloads, sparseloco.model_hash(params)))
    assert all(len(span) > 1 for span in compressor.layout.spans.values())
    assert len(outcomes) == 1


def test_the_kernels_work_while_python_is_exiting():
    script = """
import atexit, torch, sparseloco
torch.set_num_threads(2)
compressor, delta = sparseloco.Compressor({"w": (2048, 1024)}), {"w": torch.ones(2048, 1024)}
atexit.register(lambda: print(sparseloco.Payload(compressor.compress(delta), compressor.layout).count))
compressor.compress(delta)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "32768\n"
