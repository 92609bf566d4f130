"""Reading a run into a chronicle, at once or as it grows."""

from collections.abc import Iterator, Mapping

from neurons.protocol.progress import Stall
from neurons.records.choice import Choice, Wanted, choose
from neurons.records.verifier import Mismatch, RecordVerifier
from neurons.report.chronicle import Chronicle
from neurons.report.content import content
from neurons.report.frames import frame
from neurons.report.recheck import Changed, Recheck
from neurons.report.stalls import current_stall


class Follower:
    def __init__(self, wanted: Wanted, names: Mapping[str, str] | None = None) -> None:
        self.wanted, self.names = wanted, names
        self.chronicle = Chronicle()
        self.choice: Choice | None = None
        self.mismatch: Mismatch | None = None  # of the last reading; the chronicle waits until it is gone
        self.stall: Stall | None = None
        self._recheck: Recheck | None = None

    @property
    def verifier(self) -> RecordVerifier | None:
        return self.choice.walk.verifier if self.choice else None

    def read(self) -> Iterator[int]:
        """Take in the windows not yet seen, and yield each one's number. Raises UserError or an Outage."""
        try:
            self.choice = self.choice or choose(self.wanted)
            walk = self.choice.walk
            self._recheck = self._recheck or Recheck(walk)
            self._recheck.require_unchanged()
            for record, payout in walk.advance():
                self.mismatch = None
                assert walk.verifier.link
                self._recheck.add(walk.verifier.link)
                self.chronicle.add(frame(record, payout, walk.verifier.manifests), walk.verifier.manifest)
                yield record.window
            self.mismatch = None
        except Mismatch as mismatch:
            self.mismatch = mismatch
        if self.choice:
            verifier = self.choice.walk.verifier
            self.stall = current_stall(self.choice.sources, verifier.run, verifier.manifests)

    def read_all(self) -> None:
        for _ in self.read():
            pass

    def content(self, status: str | None = None) -> str:
        alert = str(self.mismatch) if self.mismatch else None
        changed = isinstance(self.mismatch, Changed)
        return content(self.chronicle, self.verifier, self.names, alert, status, changed, self.stall)
