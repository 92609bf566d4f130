"""`gauntlet replay`"""

import gc
import json
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rich.console import Console

from gauntlet.payout import Payout
from neurons.cli import replay_json, replay_view, terminal
from neurons.common.errors import UserError
from neurons.protocol.records import Record
from neurons.records.sources import FolderReader, Source, find
from neurons.records.verified import VerifiedRecords
from neurons.records.verifier import Mismatch
from neurons.replay import csv_export
from neurons.replay.ranges import Span
from neurons.replay.recompute.options import TOLERANCE, RecomputeOptions
from neurons.replay.replay import Plan, Replay, replay_source
from neurons.replay.rules import rules


@dataclass(frozen=True, kw_only=True)
class Request:
    policy: str | None = None
    settings: Sequence[str] = ()
    recompute: bool = False
    from_window: int = 0
    to_window: int | None = None
    csv: Path | None = None
    csv_windows: Path | None = None
    run: str | None = None
    local_buckets: bool = False
    data_from: Sequence[str] = ()
    device: str | None = None
    micro_batch: int | None = None
    tolerance: float | None = None

    def __post_init__(self) -> None:
        if self.to_window is not None and self.to_window < self.from_window:
            raise UserError(f"--to-window {self.to_window} is before --from-window {self.from_window}")
        for name in "data_from", "device", "micro_batch", "tolerance":
            if not self.recompute and getattr(self, name) not in (None, ()):
                raise UserError(f"--{name.replace('_', '-')} is for --recompute; add that, or leave it out")
        if self.tolerance is not None and not 0 <= self.tolerance <= 1:
            raise UserError(f"--tolerance is {self.tolerance}; choose 0 to 1, such as {TOLERANCE}")
        if self.csv and self.csv_windows and self.csv.absolute() == self.csv_windows.absolute():
            raise UserError("--csv and --csv-windows name one file; give each its own")


class _Unsound(Exception):
    """Ends an export without writing it."""


def command(root: Path | str, as_json: bool, request: Request | None = None) -> int:
    request, console = request or Request(), terminal.console(as_json)
    plan = Plan(rules(request.policy, request.settings), Span(request.from_window, request.to_window))
    sources = find(str(root), run=request.run, local_buckets=request.local_buckets)
    if request.recompute:
        plan = replace(plan, recompute=_recompute_options(request))
    gc.freeze()  # else each full collection goes through all that was imported
    results = _exporting(sources, plan, request)
    for result in results:
        replay_view.show(console, result)
    if as_json:
        print(json.dumps(replay_json.everything(results)))
    _tell_of_exports(console, request, written=_sound(results))
    if any(result.mismatch for result in results):
        return 1
    if not _sound(results):
        raise UserError("no window could be recomputed, so no measurement was checked")
    return 0


def _exporting(sources: Sequence[Source], plan: Plan, request: Request) -> list[Replay]:
    """The files are begun first, so that a wrong path shows before the work."""
    results: list[Replay] = []
    with suppress(_Unsound), ExitStack() as stack, replay_view.progress() as at_window:
        totals, windows = (
            stack.enter_context(csv_export.open_csv(path, columns(plan.rules))) if path else None
            for path, columns in (
                (request.csv, csv_export.total_columns),
                (request.csv_windows, csv_export.window_columns),
            )
        )

        def on_summed(record: Record, recorded: Payout, others: Sequence[Payout]) -> None:
            at_window(record.window)
            if windows:
                windows.add(csv_export.window_rows(record, recorded, others))

        copies = _copies(sources)
        for source in sources:
            own = Plan(span=plan.span) if source in copies else replace(plan, on_summed=on_summed)
            results.append(replay_source(source, own))
            if totals and source not in copies:
                totals.add(csv_export.total_rows(results[-1]))
        _require_windows(results, plan.span)
        if not _sound(results):
            raise _Unsound
    return results


def _copies(sources: Sequence[Source]) -> set[Source]:
    """A local network keeps each validator's records twice. Both are checked, but one is worked on."""
    if len(sources) == 1:
        return set()
    seen, copies = set(), set[Source]()
    for source in sorted(
        sources, key=lambda s: not (isinstance(s, FolderReader) and (s.folder / "mirror").is_dir())
    ):
        with suppress(Mismatch):
            if (tip := VerifiedRecords(source).tip) in seen:
                copies.add(source)
            seen.add(tip)
    return copies


def _require_windows(results: Sequence[Replay], span: Span) -> None:
    if span == Span() or any(r.mismatch or r.summed or (r.recomputed and r.recomputed.gone) for r in results):
        return
    asked = f"from window {span.first}" + ("" if span.last is None else f" to window {span.last}")
    lasts = [result.verifier.link.window for result in results if result.verifier and result.verifier.link]
    raise UserError(
        f"there is no record {asked}" + (f"; the last is of window {max(lasts)}" if lasts else "")
    )


def _sound(results: Sequence[Replay]) -> bool:
    recomputed = [result.recomputed for result in results if result.recomputed]
    nothing = bool(recomputed) and not any(each.done for each in recomputed)
    return not nothing and not any(result.mismatch for result in results)


def _tell_of_exports(console: Console, request: Request, written: bool) -> None:
    for path in filter(None, (request.csv, request.csv_windows)):
        console.print(
            f"{'Wrote' if written else 'Did not write'} {terminal.sanitize(str(path))}", soft_wrap=True
        )


def _recompute_options(request: Request) -> RecomputeOptions:
    return RecomputeOptions(
        data_from=request.data_from,
        local_buckets=request.local_buckets,
        device=request.device or "auto",
        micro_batch=request.micro_batch,
        tolerance=TOLERANCE if request.tolerance is None else request.tolerance,
    )
