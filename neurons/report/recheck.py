"""Noticing that something has changed after it was checked, without folding the whole run again."""

import os
from collections import deque
from contextlib import suppress

from neurons.protocol import paths
from neurons.protocol.records import Link
from neurons.records import reading
from neurons.records.places import Folder
from neurons.records.sources import Walk
from neurons.records.verifier import Mismatch

Stamp = tuple[int, int, int]  # a file's inode, size and ctime, which no program can set back


class Changed(Mismatch):
    """What held up when it was read no longer does."""


class Recheck:
    """A folder shows which files were touched. A bucket does not, so its records are read again in turn."""

    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        self._digests: dict[int, str] = {}  # of the checked records, by window
        self._stamps: dict[str, Stamp] = {}  # by name, from before each file was last read
        self._turns = deque[int]()  # the windows that are left of this round through a bucket
        self._due = set[int]()  # a changed record stays here until it is put back

    def add(self, link: Link) -> None:
        self._digests[link.window] = link.digest

    def require_unchanged(self) -> None:
        """Call it before each reading of new records. Raises Changed, UserError or an Outage."""
        source = self._walk.source
        if isinstance(source, Folder):
            self._due.update(self._touched(source))
        elif not self._due:
            self._due.update(self._next_turns())
        try:
            self._walk.require_same_documents()
            for windows in reading.batches(sorted(self._due)):
                for window, found in source.fetch(windows).items():
                    reading.require_digest(window, found, self._digests[window])
                    self._due.remove(window)
        except Mismatch as mismatch:
            raise Changed(mismatch.window, mismatch.reason) from mismatch

    def _touched(self, source: Folder) -> list[int]:
        before, self._stamps = self._stamps, {}
        with suppress(OSError), os.scandir(source.folder / paths.RECORDS) as files:
            for file in files:
                with suppress(OSError):  # a draft may be gone by now
                    stat = file.stat()
                    self._stamps[file.name] = stat.st_ino, stat.st_size, stat.st_ctime_ns
        names = ((window, paths.record_name(window)) for window in self._digests)
        return [w for w, name in names if name not in before or before[name] != self._stamps.get(name)]

    def _next_turns(self) -> list[int]:
        self._turns = self._turns or deque(self._digests)
        return [self._turns.popleft() for _ in range(min(reading.BATCH, len(self._turns)))]
