"""python -m simulation.longevity: whether anything about a node grows as a run gets old."""

import argparse
import gc
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, fields
from statistics import median
from types import FunctionType, ModuleType

import torch
from loguru import logger

from neurons.chain.embedded import EmbeddedChain
from neurons.node.base import Node
from simulation.member import KEEP_WINDOWS, Member
from simulation.outside import Site, World
from simulation.toy import CHECKPOINT_STEPS
from simulation.trial import Trial, trial

WARM_WINDOWS = 70  # until the caches are full, and there is a snapshot
EVERY = 23  # windows; a prime, so that samples fall at all points between checkpoints and snapshots
MOST_GROWTH = 1.15  # of a figure, from the run's first third to its last
MOST_TIME_GROWTH = 1.5  # Times are noisier.
# The oldest checkpoint that is kept lies up to one interval before the cut, and pruning lags by a window.
RETAINED_WINDOWS = KEEP_WINDOWS + 2 * CHECKPOINT_STEPS + 3
KEPT_FOR_GOOD = "records", "steps", "certificates"
FOLDER_BYTES = 4096


@dataclass(frozen=True, kw_only=True)
class Sample:
    """The bytes leave out what is kept for good: records, steps, certificates, and a bucket's checkpoints."""

    validator_memory_bytes: int
    miner_memory_bytes: int
    window_ms: float  # of CPU, for all nodes together
    validator_restart_ms: float
    validator_restart_reads: int
    miner_restart_ms: float
    miner_restart_reads: int
    validator_bucket_bytes: int
    miner_bucket_bytes: int
    validator_disk_bytes: int
    miner_disk_bytes: int
    oldest_upload_windows: int  # the age of the oldest upload, mirror or proposal
    spare_checkpoints: int  # how many more the bucket may hold, by `allowed_checkpoints`


def samples(played: Trial, windows: int, every: int) -> Iterator[Sample]:
    """One validator and one miner never stop, so that a leak shows. Another of each is restarted."""
    validator, restarted_validator, miner, restarted_miner, *_ = played.members
    played.play(WARM_WINDOWS, faults=False)
    while played.number < windows:
        began = time.process_time()
        played.play(every, faults=False)
        window_ms = 1000 * (time.process_time() - began) / every
        validator_ms, validator_reads = _restart(played, restarted_validator)
        miner_ms, miner_reads = _restart(played, restarted_miner)
        yield Sample(
            validator_memory_bytes=_memory(validator.node),
            miner_memory_bytes=_memory(miner.node),
            window_ms=window_ms,
            validator_restart_ms=validator_ms,
            validator_restart_reads=validator_reads,
            miner_restart_ms=miner_ms,
            miner_restart_reads=miner_reads,
            validator_bucket_bytes=_bucket(validator),
            miner_bucket_bytes=_bucket(miner),
            validator_disk_bytes=_disk(validator),
            miner_disk_bytes=_disk(miner),
            oldest_upload_windows=played.number - min(map(oldest_window, (validator, miner))),
            spare_checkpoints=allowed_checkpoints(played.number) - _checkpoints(validator),
        )


def growth(taken: list[Sample]) -> dict[str, tuple[float, float]]:
    """Each figure's median over the first third of the samples, and over the last."""
    third = max(len(taken) // 3, 1)
    columns = {field.name: [getattr(sample, field.name) for sample in taken] for field in fields(Sample)}
    del columns["oldest_upload_windows"], columns["spare_checkpoints"]  # they have bounds of their own
    return {name: (median(column[:third]), median(column[-third:])) for name, column in columns.items()}


def allowed_checkpoints(steps: int) -> int:
    """The first, those of the retained windows, and one more each time that the run's age doubles."""
    return 2 + RETAINED_WINDOWS // CHECKPOINT_STEPS + (steps // CHECKPOINT_STEPS).bit_length()


def oldest_window(member: Member) -> int:
    parts = (key.split("/") for key in member.site.objects)
    return min(int(part[3][:8]) for part in parts if part[2] in ("uploads", "mirror", "proposals"))


def _restart(played: Trial, member: Member) -> tuple[float, int]:
    """From a kill until it holds the head again. No time passes, so no other node has a turn."""
    member.stop()
    member.supervise()
    began = time.process_time()
    played.world.clock.pass_time(1e-9)
    assert member.node and member.node.up_to_date
    return 1000 * (time.process_time() - began), member.bucket.reads


def _memory(node: Node | None) -> int:
    """All that can be reached from it, short of the world outside and of code."""
    seen, waiting, total = set[int](), [node], 0
    while waiting:
        thing = waiting.pop()
        if id(thing) not in seen and not isinstance(thing, _OUTSIDE):
            seen.add(id(thing))
            total += sys.getsizeof(thing) + (thing.nbytes if isinstance(thing, torch.Tensor) else 0)
            waiting += gc.get_referents(thing)
    return total


def _checkpoints(member: Member) -> int:
    return sum("/checkpoints/" in key and key.endswith("/index.json") for key in member.site.objects)


def _bucket(member: Member) -> int:
    lasting = *KEPT_FOR_GOOD, "checkpoints"
    return sum(len(data) for key, data in member.site.objects.items() if key.split("/")[2] not in lasting)


def _disk(member: Member) -> int:
    paths = (path for path in member.folder.rglob("*") if path.parent.name not in KEPT_FOR_GOOD)
    return sum(path.stat().st_size if path.is_file() else FOLDER_BYTES for path in paths)


_OUTSIDE = World, Site, EmbeddedChain, type, ModuleType, FunctionType


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m simulation.longevity", description=__doc__)
    parser.add_argument("--windows", type=int, default=2000)
    windows = parser.parse_args().windows
    torch.set_num_threads(1)
    logger.remove()
    with trial(0, stakes=((60, 40), 0)) as played:
        taken = list(samples(played, max(windows, 2 * WARM_WINDOWS), every=EVERY))
        print(f"{played.number:,} windows\n{'':26}{'first third':>14}{'last third':>14}{'ratio':>8}")
    grown = []
    for name, (first, last) in growth(taken).items():
        print(f"{name:26}{first:14,.1f}{last:14,.1f}{last / first:8.2f}")
        if last > first * (MOST_TIME_GROWTH if name.endswith("_ms") else MOST_GROWTH):
            grown.append(name)
    oldest = max(sample.oldest_upload_windows for sample in taken)
    print(f"The oldest upload kept was {oldest} windows old; the retention allows {RETAINED_WINDOWS}.")
    if oldest > RETAINED_WINDOWS:
        grown.append("the age of what is kept")
    spare = min(sample.spare_checkpoints for sample in taken)
    print(f"The bucket stayed {spare} checkpoints under what the thinning series allows.")
    if spare < 0:
        grown.append("the count of checkpoints")
    print(f"Not flat: {', '.join(grown)}" if grown else "All flat.")
    return 1 if grown else 0


if __name__ == "__main__":
    sys.exit(main())
