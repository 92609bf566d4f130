"""Checks that a local network's records survived its kills byte for byte, and that they replay."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from neurons.protocol.paths import RECORDS, RunPaths
from neurons.protocol.records import Record
from neurons.replay.replay import replay
from neurons.storage import Store

READ_TIMEOUT_S = 30.0


@dataclass(frozen=True)
class Findings:
    records_before_kills: int
    faults: list[str]
    missed: dict[str, list[int]]  # each validator's windows without a record


class RecordCheck:
    def __init__(self, paths: RunPaths) -> None:
        self.paths = paths
        self._seen: dict[tuple[str, str], set[bytes]] = {}  # digests, by validator and key

    def note(self, validator: str, bucket: Store) -> None:
        """Remember the records that the bucket holds now."""
        for key in bucket.sizes(self.paths.folder(RECORDS)):
            if data := bucket.read(bucket.address, key, limit=Record.MAX_BYTES, timeout_s=READ_TIMEOUT_S):
                self._seen.setdefault((validator, key), set()).add(_digest(data))

    def check(self, folders: Mapping[str, Path], windows: int) -> Findings:
        """`folders` has the last copy of each validator's bucket."""
        faults = []
        missed = {}
        for (validator, key), digests in sorted(self._seen.items()):
            if not (path := folders[validator] / key).exists():
                faults.append(f"{validator} has lost {key}")
            elif digests != {_digest(path.read_bytes())}:
                faults.append(f"{validator} has changed {key}")
        for validator, folder in folders.items():
            if mismatch := replay((folder / self.paths.manifest).parent).mismatch:
                faults.append(f"the records of {validator} do not replay: {mismatch}")
            missed[validator] = [n for n in range(windows) if not (folder / self.paths.record(n)).exists()]
        return Findings(len(self._seen), faults, missed)


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
