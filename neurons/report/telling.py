"""A history as lines for a terminal of 80 columns. They are made one by one, since a run may be long."""

import textwrap
from collections.abc import Iterable, Iterator

from gauntlet.evidence import Code, Identity
from neurons.report.careers import Career
from neurons.report.diagnosis import Cause, Diagnosis, counted, percent
from neurons.report.history import History, Line

Told = Iterator[tuple[str, str]]  # each line, and its style

WIDTH = 80
COLUMNS = "{:>6}  {:<12}  {:<8} {:>10} {:>10} {:>7} {:>8} {:>8}"
UNDER = " " * 8
LEGEND = (
    "Slope: how steeply the update points downhill. Gain: how far it lowered the control loss. "
    "Lift: how much more it did for the assigned data, from -1 to 1. Factors that are not listed are 1."
)


def tell(history: History, last: int) -> Told:
    if not history.careers:
        return
    yield from _windows(history, last)
    *earlier, newest = history.careers
    for identity in earlier:
        yield "", ""
        yield from _wrapped(f"Earlier: {_who(history.careers[identity])}", "bold")
        yield from _wrapped(_totals(history.careers[identity], history))
        yield from _wrapped(history.diagnoses[identity].headline)
    yield "", ""
    yield from _wrapped(_who(history.careers[newest]), "bold")
    yield from _wrapped(_totals(history.careers[newest], history))
    yield from _wrapped(f"Its last factors: {_factors(history.careers[newest].last.factors.items())}.")
    yield from _diagnosis(history.diagnoses[newest])


def _windows(history: History, last: int) -> Told:
    yield "", ""
    if 0 < last < history.lines:
        yield f"The last {last:,} of {history.lines:,} windows. --last 0 lists all.", "dim"
    yield COLUMNS.format("window", "verdict", "gathered", "slope", "gain", "lift", "rating", "pay"), "bold"
    before: Identity | None = None
    for line in history.last(last):
        identity = line["hotkey"], line["registered_at"]
        if identity != before and len(history.careers) > 1:
            yield from _wrapped(_arrival(line, before), "cyan", UNDER)
        if missed := line["validator_missed"]:
            yield from _wrapped(_gap(line["window"], missed), "dim", UNDER)
        yield from _window(line)
        before = identity
    yield "", ""
    yield from _wrapped(LEGEND, "dim")


def _arrival(line: Line, before: Identity | None) -> str:
    who = f"uid {line['uid']}, {line['hotkey']}, registered in block {line['registered_at']}"
    if before is None:
        return who
    event = "The hotkey registered again" if before[0] == line["hotkey"] else "The uid changed hands"
    return f"{event}, and nothing carries over: {who}"


def _gap(window: int, missed: int) -> str:
    which = f"window {window - 1}" if missed == 1 else f"windows {window - missed} to {window - 1}"
    return f"The validator missed {which}. That counts against nobody."


def _window(line: Line) -> Told:
    ok = line["verdict"] == Code.OK
    figures = (("slope", ".3g"), ("gain", ".3g"), ("lift", ".2f"), ("rating", ".1f"))
    cells = ["-" if line[name] is None else format(line[name], form) for name, form in figures]
    gathered = "yes" if line["gathered"] else "-"
    text = COLUMNS.format(line["window"], line["verdict"], gathered, *cells, percent(line["pay"]))
    yield text, "" if ok else "red"
    if line["reason"]:
        yield from _wrapped(line["reason"], "red", UNDER)
    if line["forfeited"]:
        yield UNDER + "drawn for scoring, and forfeited it", "red"
    if ok or line["pay"]:
        telling = (pair for pair in line["factors"].items() if f"{pair[1]:.2f}" != "1.00")
        yield from _wrapped(_factors(telling), "dim", UNDER)


def _factors(factors: Iterable[tuple[str, float]]) -> str:
    """The rating has a column of its own."""
    return ", ".join(f"{name}={round(value, 2):g}" for name, value in factors if name != "rating")


def _who(career: Career) -> str:
    return f"uid {career.last.uid}, {career.hotkey}"


def _totals(career: Career, history: History) -> str:
    verdicts = ", ".join(f"{count:,} {code}" for code, count in career.codes.most_common())
    left = " It is no longer registered." if career.last.window != history.last_window else ""
    return (
        f"Windows {career.first_window} to {career.last.window}: {verdicts}. "
        f"Scored {counted(career.scored, 'time')}, and gathered {counted(career.gathered, 'time')}. "
        f"It has {percent(career.paid / history.weight)} of all the run's pay.{left}"
    )


def _diagnosis(diagnosis: Diagnosis) -> Told:
    yield from _wrapped(diagnosis.comparison)
    yield "", ""
    current = [cause for cause in diagnosis.causes if cause.current]
    yield from _wrapped(diagnosis.headline, "bold yellow" if current else "bold green")
    for cause in diagnosis.causes:
        if cause not in current[:1]:
            yield from _wrapped(f"{'Also' if cause.current else 'Mended'}: {cause.finding}.")
        yield from _wrapped(_advice(cause), indent="  ")
    for note in diagnosis.notes:
        yield from _wrapped(note, "dim")


def _advice(cause: Cause) -> str:
    return f"That cost it {cause.cost:.0%} of full pay. {cause.remedy if cause.current else ''}"


def _wrapped(text: str, style: str = "", indent: str = "") -> Told:
    lines = textwrap.wrap(
        text, WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )
    return ((line, style) for line in lines)
