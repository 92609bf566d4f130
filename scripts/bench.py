"""Time the fused kernels against plain torch, in one run. Exits 1 if a target is missed."""

import argparse
import runpy
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

import sparseloco

SHAPES = {f"w{i}": (2048, 4096) for i in range(8)}
K = 64
PEERS = 20
COMPRESS_TARGET, APPLY_TARGET, BITS_TARGET = 4.0, 1.5, 9.6


def race(runners: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Median seconds after a warm-up. The runners take turns, so that a busy moment slows them all."""
    seconds: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(1 + repeats):
        for name, run in runners.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, default=Path(__file__).with_name("plain_torch.py"))
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    if not args.baseline.is_file():
        parser.error(f"--baseline: there is no file {args.baseline}")
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    plain = runpy.run_path(str(args.baseline))

    torch.manual_seed(0)
    params, errors, deltas = ({name: torch.zeros(shape) for name, shape in SHAPES.items()} for _ in range(3))
    compressor = sparseloco.Compressor(SHAPES, k=K)
    size = sum(param.numel() for param in params.values())
    print(f"{size:,} parameters, k={K}, {torch.get_num_threads()} threads, baseline {args.baseline.name}")

    payloads, updates = [], []
    for _ in range(PEERS):
        for delta in deltas.values():
            delta.normal_()
        payloads.append(compressor.compress(deltas))
        updates.append(plain["compress"](errors, deltas))

    seconds = race(
        {
            "pass": lambda: [params[name].add_(deltas[name]) for name in SHAPES],
            "plain compress": lambda: plain["compress"](errors, deltas),
            "fused compress": lambda: compressor.compress(deltas),
            "plain apply": lambda: plain["apply"](params, updates),
            "fused apply": lambda: sparseloco.apply(params, payloads),
        },
        args.repeats,
    )
    print(f"one pass over memory (a += b): {seconds['pass']:.3f} s\n")
    print(f"{'':28}{'plain':>9}{'fused':>9}{'passes':>8}{'faster':>8}{'target':>8}")
    met = []
    for job, label, target in [
        ("compress", "compress to bytes", COMPRESS_TARGET),
        ("apply", f"{PEERS} payloads to parameters", APPLY_TARGET),
    ]:
        slow, fast = seconds[f"plain {job}"], seconds[f"fused {job}"]
        passes = fast / seconds["pass"]
        met.append(slow / fast >= target)
        print(f"{label:28}{slow:8.3f}s{fast:8.3f}s{passes:8.1f}{slow / fast:7.1f}×{target:7.1f}×")

    bits = max(8 * len(data) / sparseloco.Payload(data, compressor.layout).count for data in payloads)
    met.append(bits <= BITS_TARGET)
    print(f"\nbits a value on the wire, all overhead counted: {bits:.3f} (target: at most {BITS_TARGET})")
    print("All targets met." if all(met) else "A target was missed.")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
