"""One registration of one hotkey: its exact totals, and its last windows."""

from collections import Counter, deque

from gauntlet.evidence import Code
from neurons.report.frames import Row

RECENT = 50  # windows that an explanation weighs


class Career:
    def __init__(self, first: Row) -> None:
        (self.hotkey, self.registered_at), self.first_window = first.identity, first.window
        self.recent: deque[Row] = deque(maxlen=RECENT)
        self.codes: Counter[Code] = Counter()
        self.faults: dict[Code, tuple[int, str]] = {}  # the last window with each verdict, and its reason
        self.first_drawn: int | None = None
        self.paid = 0.0
        self.gathered = self.scored = self.sent_bytes = 0

    def add(self, row: Row) -> None:
        self.recent.append(row)
        self.codes[row.code] += 1
        self.paid += row.pay
        self.gathered += row.gathered
        self.scored += row.gain is not None
        if row.ok:
            self.sent_bytes += row.size
        else:
            self.faults[row.code] = row.window, row.reason
        if self.first_drawn is None and (row.gain is not None or row.forfeited):
            self.first_drawn = row.window

    @property
    def last(self) -> Row:
        return self.recent[-1]

    @property
    def windows(self) -> int:
        return self.codes.total()

    @property
    def committed(self) -> bool:
        """The owner and the validators are registered too, but never seal."""
        return self.codes[Code.MISSED] < self.windows

    def totals(self, all_weight: float) -> dict[str, object]:
        return {
            "hotkey": self.hotkey,
            "uid": self.last.uid,
            "registered_at": self.registered_at,
            "first_window": self.first_window,
            "last_window": self.last.window,
            "pay_share": self.paid / all_weight if all_weight else 0.0,
            "verdicts": dict(self.codes.most_common()),
            "gathered": self.gathered,
            "scored": self.scored,
            "bytes": self.sent_bytes,
            "rating": self.last.rating,
        }
