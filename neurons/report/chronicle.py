"""All that a page tells, gathered one window at a time."""

from gauntlet.evidence import Identity
from neurons.protocol.manifest import Manifest
from neurons.report.careers import Career
from neurons.report.diagnosis import Diagnosis, diagnose
from neurons.report.frames import Frame
from neurons.report.timeline import Timeline

KEPT_AFTER_LEAVING = 5  # windows; a long run sees thousands of miners come and go


class Chronicle:
    def __init__(self) -> None:
        self.careers: list[Career] = []  # a career's place here is its seat
        self.timeline = Timeline()
        self.windows = self.missed = self.stepless = self.outdated = 0
        self.weight = self.burned = 0.0  # the first includes the second
        self.first_loss = self.last_loss = 0.0
        self.closed: dict[int, Diagnosis] = {}  # of the seats whose miners have left
        self._seats: dict[Identity, int] = {}

    def add(self, frame: Frame, manifest: Manifest) -> None:
        self._count(frame)
        before, self._seats = self._seats, {}
        for row in frame.rows:
            if (seat := before.pop(row.identity, None)) is None:
                seat = len(self.careers)
                self.careers.append(Career(row))
            self._seats[row.identity] = seat
            self.careers[seat].add(row)
            self.weight += row.pay
        for seat in before.values():
            self._close(seat, manifest)
        self.timeline.add(frame, list(self._seats.values()))

    def share(self, weight: float) -> float:
        return weight / self.weight if self.weight else 0.0

    def _count(self, frame: Frame) -> None:
        if not self.windows:
            self.first_loss = frame.loss
        self.last_loss = frame.loss
        self.windows += 1
        self.missed += frame.missed
        self.stepless += not frame.stepped
        self.outdated += frame.outdated
        self.burned += frame.burned
        self.weight += frame.burned

    def _close(self, seat: int, manifest: Manifest) -> None:
        career = self.careers[seat]
        self.closed[seat] = diagnose(career, manifest)
        while len(career.recent) > KEPT_AFTER_LEAVING:
            career.recent.popleft()
