"""The Triton kernels without a GPU: their results, their PTX and when they are chosen."""

import importlib.util
import os
import re
import subprocess
import sys
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import sparseloco
from sparseloco import aggregate, backends, kernels, reference
from tests.sparseloco.inputs import tensors

ROOT = Path(__file__).parents[2]
GPU = torch.device("cuda", 0)


@pytest.fixture
def cuda():
    if importlib.util.find_spec("triton") is None:
        required = os.environ.get("GAUNTLET_REQUIRE_SERVERS") == "1"
        (pytest.fail if required else pytest.skip)("triton is not installed; on Linux, make test installs it")
    return importlib.import_module("sparseloco.cuda")


def test_the_cases_pass_in_the_interpreter(cuda):
    child = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            "tests/sparseloco/test_triton_cases.py",
        ],
        cwd=ROOT,
        env={**os.environ, "TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0 and "skipped" not in child.stdout, child.stdout + child.stderr


def test_every_form_compiles_for_an_h100_with_exact_arithmetic(cuda, monkeypatch, tmp_path):
    import triton
    from triton.backends.compiler import GPUTarget

    h100 = SimpleNamespace(
        get_current_device=lambda: "h100",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    monkeypatch.setattr(type(triton.runtime.driver), "active", h100)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    forms = {}

    def compile_only(kernel, grid):
        def launch(*arguments, **options):
            form = kernel.warmup(*arguments, grid=grid, **options)
            forms[form.hash] = form, arguments[-1] is True

        return launch

    monkeypatch.setattr(triton.JITFunction, "__getitem__", compile_only)

    def launch_all(shapes, k, offset):
        layout = sparseloco.Layout(shapes)
        update = sparseloco.Payload(sparseloco.Compressor(shapes, k).compress(tensors(shapes)), layout)
        for segment, dtype in product(layout.segments, [torch.float32, torch.bfloat16]):
            error = torch.zeros(segment.size + offset)[offset:]
            cuda.select_run(error, error.to(dtype), cuda.runs.Run([segment]), k, 0.95)
            for scales in np.float32([[1, 1], [1, 2]]):
                tables = aggregate.tables([update], layout, False)
                cuda.aggregate_all(error, layout, segment.name, [update.frame], tables, scales)

    launch_all(importlib.import_module("sparseloco.cuda.check").LAYOUT.shapes, 150, 0)
    assert sorted(form.name for form, _ in forms.values()) == ["quantize", *["select"] * 4, *["step"] * 2]
    for k, offset in (1, 0), (4096, 1):
        launch_all({"a": (), "b": (1024, 1024), "c": (5, 1), "d": (4096,)}, k, offset)
    assert len(forms) == 7, "a form that the check on first use has not run"

    for form, aligned in forms.values():
        ptx = form.asm["ptx"]
        assert ".target sm_90" in ptx and form.asm["cubin"]
        assert not form.metadata.enable_fp_fusion
        assert not re.search(r"\b(fma|atom|red)\.|\bmad\.\S*f\d\d|\.ftz|\.approx", ptx), form.name
        # Without a stated rounding, the assembler may still fuse them.
        assert set(re.findall(r"\b(?:add|sub|mul)(\S*)\.f(?:32|64)", ptx)) == {".rn"}, form.name
        assert "ld.global.v4" in ptx or not aligned
        # The interpreter has no threads, so only this sees a barrier go missing.
        barriers = len(re.findall(r"\b(?:ttg|gpu)\.barrier", form.asm["ttir"]))
        assert barriers == {"select": 0, "quantize": 1, "step": 3}[form.name]


def test_auto_takes_the_kernels_on_a_gpu_after_one_check(cuda, unchecked, monkeypatch):
    checked = []
    monkeypatch.setattr("sparseloco.cuda.check.check", checked.append)
    other = torch.device("cuda", 1)
    assert [backends.choose("auto", device) for device in (GPU, GPU, other)] == [cuda] * 3
    assert checked == [GPU, other]
    assert backends.choose("reference", GPU) is backends.choose("auto", torch.device("meta")) is reference


def test_without_triton_a_gpu_gets_torch_and_one_warning(unchecked, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("sparseloco.cuda")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr(sparseloco, "cuda", raising=False)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.warns(backends.KernelFallbackWarning, match="cuda:0.*triton") as caught:
        assert backends.choose("auto", GPU) is backends.choose("triton", GPU) is reference
    assert len(caught) == 1
    for name in [name for name in sys.modules if name.startswith("sparseloco.cuda")]:
        del sys.modules[name]  # what was imported before the failure


def test_the_triton_backend_refuses_tensors_on_the_cpu_but_reads_payloads_there(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="CUDA devices, not on cpu"):
        sparseloco.Compressor({"w": (3,)}, backend="triton")
    assert backends.choose("triton") is kernels


@pytest.mark.parametrize("ks", [[64], [4096], [128] * 20])
def test_runs_cover_a_large_model_with_scratch_under_its_budget(cuda, ks):
    layout = sparseloco.Layout({"embedding": (128_256, 4096), "norm": (4096,), "up": (14_336, 4096)})
    slots = cuda.runs.budget(int(layout.sizes.sum())) // 6
    plan = list(cuda.runs.split(layout.segments, ks, slots))
    assert [segment for run in plan for segment in run.segments] == layout.segments
    assert max(len(run.tile_sizes) * sum(map(run.slots, ks)) for run in plan) * 6 <= 0.04 * layout.sizes.sum()
    assert len(plan) < len(layout.segments) / 10
