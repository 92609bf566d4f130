"""Explanations and the report page, from checked records alone: no model, and no torch."""

from collections.abc import Mapping
from pathlib import Path

from neurons.records.choice import Wanted
from neurons.report import page
from neurons.report.follower import Follower


def write(target: str, out: Path, names: Mapping[str, str] | None = None) -> Path:
    """`names` label hotkeys. Raises Mismatch once the page is written, which then says so too."""
    page.require_writable(out)
    follower = Follower(Wanted(target), names)
    follower.read_all()
    page.save(out, follower.content())
    if follower.mismatch:
        raise follower.mismatch
    return out
