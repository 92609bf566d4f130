"""Runs the cases, in a process that may crash. It prints one line of JSON for each parser."""

import json
import mmap
import re
import resource
import signal
import sys
import time
import traceback
import tracemalloc
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from random import Random

from .target import Target, require

HANG_S = 30
MEMORY_MEASURED_EVERY = 64  # tracing every allocation is slow
MOST_FAULTS = 10


def _make(module: str, name: str, *arguments: object) -> Target:
    """Imported late: documents need no torch, and payloads no transformers."""
    target: Target = getattr(import_module(f"{__package__}.{module}"), name)(*arguments)
    return target


TARGETS: dict[str, Callable[[], Target]] = {
    "payload": partial(_make, "payloads", "Payloads"),
    "upload": partial(_make, "documents", "Uploads"),
    "commitment": partial(_make, "documents", "CommitmentSlots"),
    "step": partial(_make, "documents", "Steps"),
    "vote": partial(_make, "documents", "votes"),
    "manifest": partial(_make, "documents", "manifests"),
    "amendments": partial(_make, "documents", "amendments"),
    "record": partial(_make, "documents", "records"),
    "tip": partial(_make, "documents", "tips"),
    "pointer": partial(_make, "documents", "pointers"),
    "catalog": partial(_make, "documents", "catalogs"),
    "certificates": partial(_make, "documents", "CertificateLists"),
    "progress": partial(_make, "documents", "progresses"),
    "snapshot": partial(_make, "standings", "snapshots"),
    "origin": partial(_make, "standings", "origins"),
    "checkpoint-index": partial(_make, "tensors", "Checkpoints", False),
    "checkpoint-part": partial(_make, "tensors", "Checkpoints", True),
    "shard": partial(_make, "tensors", "Shards"),
    "miner-state": partial(_make, "tensors", "MinerStates"),
    "muon-state": partial(_make, "tensors", "MuonStates"),
    "state-index": partial(_make, "states", "Indexes"),
    "state-part": partial(_make, "states", "StateParts", False),
    "muon-state-part": partial(_make, "states", "StateParts", True),
}


@dataclass
class Counts:
    parser: str
    accepted: Counter[str] = field(default_factory=Counter)  # by what came of using it
    refused: Counter[str] = field(default_factory=Counter)
    faults: dict[str, int] = field(default_factory=dict)  # the first case of each
    slowest_s: float = 0.0
    most_bytes: int = 0
    most_of_allowance: float = 0.0
    resident_growth_bytes: int = 0  # this sees native allocations too


def reason(message: str) -> str:
    """Without the numbers, names and places that differ from one input to the next."""
    message = re.sub(
        r" \(runs/.*|: line \d.*| at line \d.*|(?<=can't decode).*", "", message, flags=re.DOTALL
    )
    message = re.sub(r"(deserializing[^:]*: [^:`]*).*", r"\1", message, flags=re.DOTALL)
    message = re.sub(r"""valid at .*?: ['"]([^'"]*).*""", r"valid: \1", message, flags=re.DOTALL)
    message = re.sub(r"format .* is unknown", "format _ is unknown", message)
    message = re.sub(r"(?<=signature of ).*|(?<=Input tag ).*|(?<=it is of ).*", "_", message)
    return ascii(re.sub(r"(?<!\w)'.*?'|-?\b[0-9a-f]*\d\w*|\b[a-f]{8}\b", "_", message))[1:-1][:110]


def run(name: str, seed: int, cases: range, progress: mmap.mmap) -> Counts:
    target, counts = TARGETS[name](), Counts(name)
    resident = _resident_bytes()
    for number in cases:
        progress[:] = f"{name} {number}".encode().ljust(len(progress))
        signal.alarm(HANG_S)  # with no handler it ends the process, even inside a kernel
        case = target.mutate(Random(f"{name}/{seed}/{number}"))
        began = time.process_time()
        try:
            _attempt(target, case, counts)
            counts.slowest_s = max(counts.slowest_s, time.process_time() - began)
            if number % MEMORY_MEASURED_EVERY == 0:
                _measure_memory(target, case, counts)
        except Exception as error:  # noqa: BLE001 - finding these is the point
            place = traceback.extract_tb(error.__traceback__)[-1]
            fault = f"{type(error).__name__} in {place.name}: {reason(str(error))}"
            if counts.faults.setdefault(fault, number) == number and len(cases) == 1:
                traceback.print_exc()
            if len(counts.faults) == MOST_FAULTS:
                break
    signal.alarm(0)
    progress[:] = b" " * len(progress)
    counts.resident_growth_bytes = _resident_bytes() - resident
    return counts


def _attempt(target: Target, case: object, counts: Counts) -> None:
    try:
        use = target.parse(case)
    except target.refusal as error:
        counts.refused[reason(str(error))] += 1
    else:
        counts.accepted[reason(use() or "used")] += 1


def _measure_memory(target: Target, case: object, counts: Counts) -> None:
    """On a second run, so that imports and caches do not count. It sees numpy's and Numba's arrays."""
    tracemalloc.start()
    try:
        _attempt(target, case, Counts(""))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    counts.most_bytes = max(counts.most_bytes, peak)
    counts.most_of_allowance = max(counts.most_of_allowance, peak / target.allowance(case))
    require(peak <= target.allowance(case), f"it took {peak} bytes, more than its allowance")


def _resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main(progress_file: str, seed: str, first: str, *jobs: str) -> None:
    warnings.simplefilter("error", RuntimeWarning)  # numpy's overflows
    # So that a runaway allocation is a MemoryError here, and no harm to the machine.
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (4 * 2**30, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    with Path(progress_file).open("r+b") as file, mmap.mmap(file.fileno(), 0) as progress:
        for name, count in (job.split("=") for job in jobs):
            counts = run(name, int(seed), range(int(first), int(first) + int(count)), progress)
            print(json.dumps(vars(counts)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
