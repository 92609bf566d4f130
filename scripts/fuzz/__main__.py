"""Fuzz our parsers. Exits 1 if any input gives anything but a result or its parser's refusal."""

import argparse
import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from .target import ROOT
from .worker import HANG_S, TARGETS, Counts

PAYLOAD_CASES, OTHER_CASES = 1_000_000, 2000


def campaign(cases: Mapping[str, int], seed: int = 0, first: int = 0) -> Iterator[Counts]:
    """Each parser's counts. A case that ends the worker is a fault, and the next parser gets a new one."""
    waiting = dict(cases)
    while waiting:
        with tempfile.TemporaryDirectory() as folder:
            (progress := Path(folder, "progress")).write_bytes(b" " * 64)
            jobs = [f"{name}={count}" for name, count in waiting.items()]
            command = [sys.executable, "-m", f"{__package__}.worker", str(progress), str(seed), str(first)]
            environment = _environment() | {"TMPDIR": folder}
            with subprocess.Popen(
                [*command, *jobs], cwd=ROOT, env=environment, stdout=subprocess.PIPE
            ) as child:
                for line in child.stdout or ():
                    counts = Counts(**json.loads(line))
                    del waiting[counts.parser]
                    yield counts
            if waiting:
                del waiting[name := next(iter(waiting))]
                number = progress.read_text().strip().partition(" ")[2]
                hung = child.returncode == -signal.SIGALRM
                fault = f"no answer in {HANG_S} s" if hung else f"the worker ended with {child.returncode}"
                yield Counts(name, faults={fault: int(number or first)})


def _environment() -> dict[str, str]:
    """Numba's cache tells neither checked kernels from unchecked ones, nor a change to an intrinsic."""
    sources = b"".join(path.read_bytes() for path in sorted((ROOT / "sparseloco").rglob("*.py")))
    cache = Path(__file__).with_name("__pycache__") / f"numba-{hashlib.sha256(sources).hexdigest()[:16]}"
    return {**os.environ, "NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(cache), "OMP_NUM_THREADS": "1"}


def describe(counts: Counts, seed: int) -> Iterator[str]:
    yield (
        f"{counts.parser}: {sum(counts.accepted.values()):,} accepted, "
        f"{sum(counts.refused.values()):,} refused for {len(counts.refused)} reasons, "
        f"{len(counts.faults)} faults; "
        f"slowest {counts.slowest_s * 1000:.0f} ms; "
        f"at most {counts.most_bytes / 2**20:.2f} MiB and {counts.most_of_allowance:.0%} of the allowance; "
        f"the process grew by {counts.resident_growth_bytes / 2**20:.0f} MiB"
    )
    for title, reasons in ("accepted", counts.accepted), ("refused", counts.refused):
        for reason, count in Counter(reasons).most_common():
            yield f"  {count:9,} {title}: {reason}"
    for fault, number in counts.faults.items():
        yield f"  FAULT {fault}"
        yield f'    make fuzz ARGS="{counts.parser} --seed {seed} --first {number} --cases 1"'


def main() -> int:
    parser = argparse.ArgumentParser(prog="make fuzz", description=__doc__)
    parser.add_argument("parsers", nargs="*", help=f"by default all: {', '.join(TARGETS)}")
    parser.add_argument(
        "--cases", type=int, help=f"{PAYLOAD_CASES:,} payloads and {OTHER_CASES:,} of the rest"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    args = parser.parse_args()
    if unknown := [name for name in args.parsers if name not in TARGETS]:
        parser.error(f"there is no parser {unknown[0]!r}; choose from {', '.join(TARGETS)}")
    if args.cases is not None and args.cases < 1:
        parser.error("--cases must be at least 1")
    usual = dict.fromkeys(TARGETS, OTHER_CASES) | {"payload": PAYLOAD_CASES}
    failed = False
    for counts in campaign(
        {n: args.cases or usual[n] for n in args.parsers or TARGETS}, args.seed, args.first
    ):
        print(*describe(counts, args.seed), sep="\n", flush=True)
        failed |= bool(counts.faults)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
