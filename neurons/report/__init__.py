"""Explanations and the report page, made from verified records alone, with no model and no torch."""

from collections.abc import Mapping
from pathlib import Path

from neurons.records.choice import RecordQuery
from neurons.report import page
from neurons.report.follower import Follower


def write(target: str, out: Path, names: Mapping[str, str] | None = None) -> Path:
    """Verify a run's records and write its report to `out`, as `gauntlet report` does. Returns `out`.

    `target` is a folder that holds the records. `names` gives miners labels, by hotkey.
    If the records do not hold up, the page says so, and then Mismatch is raised.
    It raises UserError if there are no records, or if `out` cannot be written.
    """
    page.require_writable(out)
    follower = Follower(RecordQuery(target), names)
    follower.read_all()
    page.save(out, follower.content())
    if follower.mismatch:
        raise follower.mismatch
    return out
