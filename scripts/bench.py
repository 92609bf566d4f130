"""Time the fused kernels against plain torch, and weigh their bytes. Exits 1 if a target is missed."""

import argparse
import math
import multiprocessing
import runpy
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import sparseloco

PEERS = 20
JOBS = ("compress", "apply")
BITS_TARGET = 9.6
MEMORY_TARGET = 0.15  # of one fp32 model
LINEAR_TARGET = 1.5  # the time a parameter, against that at 67M
SETTLE_S = 0.02  # torch's threads spin for milliseconds after a call, which would slow the next runner

INPUTS: dict[str, Callable[[tuple[int, int]], Tensor]] = {
    "normal": torch.randn,
    "heavy tails": lambda shape: torch.empty(shape).cauchy_(),
    "95% zero rows": lambda shape: torch.randn(shape).mul_(torch.rand(shape[0], 1) < 0.05),
    "constant tiles": lambda shape: torch.randn(shape[0] // 64, shape[1] // 64).kron(torch.ones(64, 64)),
}


@dataclass(frozen=True)
class Case:
    kind: str = "normal"
    k: int = 64
    tensors: int = 8
    shape: tuple[int, int] = (2048, 4096)
    targets: tuple[float, float] = (4.0, 2.0)  # how many times faster than plain torch, for each job

    @property
    def size(self) -> int:
        return self.tensors * math.prod(self.shape)


@dataclass(frozen=True)
class Result:
    seconds: dict[str, float]
    bits: float  # a value on the wire
    memory: dict[str, float]  # each job's peak, as a share of the model


MAIN = Case(targets=(8.0, 4.0))
DENSER = Case(k=128)
HARD = [*(Case(kind) for kind in INPUTS if kind != "normal"), Case(k=32), DENSER, Case(k=256)]
# These two answer to LINEAR_TARGET alone.
SMALL, LARGE = Case(tensors=1, shape=(1280, 5248), targets=(0, 0)), Case(tensors=61, targets=(0, 0))


def race(runners: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Median seconds after a warm-up. The runners take turns, so that a busy moment slows them all."""
    seconds: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(1 + repeats):
        for name, run in runners.items():
            time.sleep(SETTLE_S)
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def peak_bytes(run: Callable[[], object]) -> int:
    """The most that Python, numpy and Numba hold at once. The kernels make no torch tensors."""
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def measure(case: Case, baseline: Path, repeats: int) -> Result:
    torch.manual_seed(0)
    plain = runpy.run_path(str(baseline))
    plain["compress"].__globals__["K"] = case.k
    shapes = {f"w{i}": case.shape for i in range(case.tensors)}
    params = {name: torch.zeros(shape) for name, shape in shapes.items()}
    compressor = sparseloco.Compressor(shapes, k=case.k)

    # Each peer deals the same matrices to its tensors in another order, which spares time and memory.
    pool = [INPUTS[case.kind](case.shape) for _ in range(PEERS)]
    picked = [plain["compress"]({"w": torch.zeros(case.shape)}, {"w": delta})["w"] for delta in pool]
    payloads = []
    updates = []
    for peer in range(PEERS):
        turns = {name: (peer + i) % PEERS for i, name in enumerate(shapes)}
        deltas = {name: pool[turn] for name, turn in turns.items()}
        compressor.reset()
        payloads.append(compressor.compress(deltas))
        updates.append({name: picked[turn] for name, turn in turns.items()})

    runners: dict[str, Callable[[], object]] = {
        "pass": lambda: [params[name].add_(deltas[name]) for name in shapes],
        "plain compress": partial(plain["compress"], compressor.error, deltas),
        "fused compress": partial(compressor.compress, deltas),
        "plain apply": partial(plain["apply"], params, updates),
        "fused apply": partial(sparseloco.apply, params, payloads),
    }
    return Result(
        race(runners, repeats),
        max(8 * len(data) / sparseloco.Payload(data, compressor.layout).count for data in payloads),
        {job: peak_bytes(runners[f"fused {job}"]) / (4 * case.size) for job in JOBS},
    )


def verdict(line: str, met: bool) -> bool:
    print(line if met else f"{line}  MISSED", flush=True)
    return met


def report(case: Case, result: Result) -> list[bool]:
    met = []
    one_pass = result.seconds["pass"]
    for job, target in zip(JOBS, case.targets, strict=True):
        slow = result.seconds[f"plain {job}"]
        fast = result.seconds[f"fused {job}"]
        line = (
            f"{case.size / 1e6:6.1f}M {case.kind:15}{case.k:4} {job:9}{slow:7.3f}s{fast:7.3f}s"
            f"{one_pass:7.3f}s{1e9 * fast / case.size:9.2f}{fast / one_pass:7.1f}{slow / fast:6.1f}×"
        )
        met.append(verdict(f"{line}{target:6.0f}×" if target else line, slow / fast >= target))
    return met


def summarize(results: dict[Case, Result]) -> list[bool]:
    bits = results[MAIN].bits
    line = f"\nbits a value on the wire at k=64, all overhead counted: {bits:.3f} (at most {BITS_TARGET})"
    met = [verdict(line, bits <= BITS_TARGET)]
    case = DENSER if DENSER in results else MAIN
    for job, share in results[case].memory.items():
        line = f"extra memory to {job} at k={case.k}: {share:.1%} of the model (under {MEMORY_TARGET:.0%})"
        met.append(verdict(line, share < MEMORY_TARGET))
    for case in SMALL, LARGE:
        for job in JOBS if case in results else ():
            here, there = (results[each].seconds[f"fused {job}"] / each.size for each in (case, MAIN))
            line = f"time a parameter to {job} at {case.size / 1e6:.1f}M: {here / there:.2f} of that at 67M"
            met.append(verdict(f"{line} (at most {LINEAR_TARGET})", here / there <= LINEAR_TARGET))
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, default=Path(__file__).with_name("plain_torch.py"))
    parser.add_argument("--repeats", type=int, default=5, help="timed runs of each job; at 512M, at most 2")
    parser.add_argument("--quick", action="store_true", help="only 67M parameters, normal deltas and k=64")
    args = parser.parse_args()
    if not args.baseline.is_file():
        parser.error(f"--baseline: there is no file {args.baseline}")
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    plain = runpy.run_path(str(args.baseline))

    print(f"{torch.get_num_threads()} threads, baseline {args.baseline.name}")
    print(f"compress: deltas to bytes. apply: {PEERS} payloads from bytes to parameters. pass: a += b.\n")
    print("   size input             k job        plain   fused    pass ns/param passes faster target")
    met = []
    results = {}
    for case in [MAIN] if args.quick else [SMALL, MAIN, LARGE, *HARD]:
        if case.k != MAIN.k and "K" not in plain:
            print(f"k={case.k} is left out, since the baseline has no global K to set")
            continue
        repeats = min(args.repeats, 2) if case is LARGE else args.repeats
        # A process for each, since plain torch's time depends on the heap that earlier work left behind.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[case] = process.submit(measure, case, args.baseline, repeats).result()
        met += report(case, results[case])
    met += summarize(results)
    if not args.quick:
        from scripts import bench_bytes  # it loads transformers, which takes seconds

        met += [verdict(*figure) for figure in bench_bytes.figures()]
    print("\nAll targets met." if all(met) else "\nA target was missed.")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
