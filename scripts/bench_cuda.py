"""Check the Triton kernels on a GPU and time them against plain torch. Exits 1 if their bits differ."""

import argparse
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

import sparseloco
from sparseloco import backends

HERE = Path(__file__).parent
SHAPE = (2048, 4096)
K = 64  # the plain torch has no other
PEERS = 20
MEANS: tuple[Literal["all", "senders"], ...] = ("all", "senders")


def on_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}


def differences(deltas: dict[str, Tensor], device: torch.device) -> list[str]:
    """What differs from the CPU kernels, which equal the reference, at the size that is timed."""
    shapes = {name: delta.shape for name, delta in deltas.items()}
    ours = sparseloco.Compressor(shapes, K, device=device)
    theirs = sparseloco.Compressor(shapes, K)
    same = {}
    payloads = []
    for turn, dtype in enumerate([torch.float32, torch.bfloat16, torch.float32], 1):
        sent = {name: delta.to(dtype) for name, delta in deltas.items()}
        payloads.append(theirs.compress(on_host(sent)))
        same[f"payload {turn}"] = ours.compress(sent) == payloads[-1]
    same["error feedback"] = sparseloco.model_hash(ours.error) == sparseloco.model_hash(theirs.error)
    for mean in MEANS:
        copies = ours.state_dict(), on_host(ours.error)
        for params in copies:
            sparseloco.apply(params, payloads, 0.7, clip=True, mean=mean)
        same[f"step with mean={mean}"] = len({sparseloco.model_hash(params) for params in copies}) == 1
    return [what for what, equal in same.items() if not equal]


def finished(work: Callable[[], object]) -> Callable[[], None]:
    def run() -> None:
        work()
        torch.cuda.synchronize()

    return run


def scratch_bytes(work: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - held


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, default=HERE / "plain_torch.py")
    parser.add_argument("--tensors", type=int, default=64, help="of 8.4M parameters each (default: 64)")
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    if not args.baseline.is_file():
        parser.error(f"--baseline: there is no file {args.baseline}")
    if min(args.repeats, args.tensors) < 1:
        parser.error("--repeats and --tensors must be at least 1")
    if not torch.cuda.is_available():
        parser.exit(
            2, "torch sees no CUDA GPU. If there is one, run make cuda. For the CPU, run make bench.\n"
        )
    device = torch.device("cuda")
    if not isinstance(backends.choose("auto", device), backends.Batched):
        parser.exit(1, "The Triton kernels failed their check; the warning above says why.\n")
    plain = runpy.run_path(str(args.baseline))
    race = runpy.run_path(str(HERE / "bench.py"))["race"]

    torch.manual_seed(0)
    shapes = {f"w{i}": SHAPE for i in range(args.tensors)}
    deltas = {name: torch.randn(SHAPE, device=device) for name in shapes}
    size = sum(delta.numel() for delta in deltas.values())
    print(
        f"{size:,} parameters, k={K}, {torch.cuda.get_device_name()}, {torch.get_num_threads()} host threads"
    )
    if wrong := differences(deltas, device):
        print(f"These differ from the CPU's bits: {', '.join(wrong)}.")
        return 1
    print("Payloads, error feedback and stepped parameters equal the CPU's, bit for bit.")

    params, errors = ({name: torch.zeros(SHAPE, device=device) for name in shapes} for _ in range(2))
    compressor = sparseloco.Compressor(shapes, K, device=device)
    payloads = []
    updates = []
    for _ in range(PEERS):
        for delta in deltas.values():
            delta.normal_()
        payloads.append(compressor.compress(deltas))
        updates.append(plain["compress"](errors, deltas))
    checked = [sparseloco.Payload(payload, compressor.layout) for payload in payloads]

    def plain_apply() -> None:
        with device:  # it names no device for its sums
            plain["apply"](params, updates)

    jobs: dict[str, tuple[str, Callable[[], object]]] = {
        "compress to bytes": ("plain compress", lambda: compressor.compress(deltas)),
        f"{PEERS} payloads to parameters": ("plain apply", lambda: sparseloco.apply(params, payloads)),
        "the same, checked before": ("plain apply", lambda: sparseloco.apply(params, checked)),
    }
    runners: dict[str, Callable[[], object]] = {
        "pass": lambda: [params[name].add_(deltas[name]) for name in shapes],
        "plain compress": lambda: plain["compress"](errors, deltas),
        "plain apply": plain_apply,
        **{label: work for label, (_, work) in jobs.items()},
    }
    seconds = race({name: finished(work) for name, work in runners.items()}, args.repeats)
    print(f"one pass over memory (a += b): {seconds['pass']:.4f} s")
    print("Plain torch keeps its updates on the GPU, and neither quantizes, codes nor checks them.\n")
    print(f"{'':28}{'plain':>9}{'triton':>9}{'passes':>8}{'faster':>8}{'scratch':>9}")
    for label, (rival, work) in jobs.items():
        slow = seconds[rival]
        fast = seconds[label]
        share = scratch_bytes(work) / (4 * size)
        print(
            f"{label:28}{slow:8.4f}s{fast:8.4f}s{fast / seconds['pass']:8.1f}{slow / fast:7.1f}×{share:9.1%}"
        )
    return 0


if __name__ == "__main__":
    sys.exit(main())
