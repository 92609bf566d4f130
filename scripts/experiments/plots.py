"""The results as pictures."""

from collections.abc import Iterator, Sequence
from statistics import fmean, pstdev

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator

from scripts.experiments.games import Played
from scripts.experiments.results import Results
from scripts.experiments.studies import LOCAL_MOMENTUM, SPARSE
from scripts.experiments.tables import RATED_NAMES
from scripts.experiments.trial import Row

# Told apart without colour too.
LOOKS = {"ddp": ("#444444", "s"), "demo": ("#009E73", "D"), "sparseloco": ("#D55E00", "o")}
DILOCO_LOOK = "#0072B2", "^"
LOSS = "Held-out loss (nats a token)"


def _panels(count: int, width: float = 7.0) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(width, 3.8), dpi=120, layout="constrained")
    panels = [figure.add_subplot(1, count, number + 1) for number in range(count)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure, panels


def loss_against_bytes(rows: Sequence[Row]) -> Figure:
    figure, (axes,) = _panels(1)
    for row in rows:
        if row.label == LOCAL_MOMENTUM or not np.isfinite(row.loss):  # the first lies on DiLoCo's point
            continue
        colour, marker = LOOKS.get(row.best.trial.method, DILOCO_LOOK)
        point = (row.best.sent, row.loss)
        error = pstdev(each.loss for each in row.seeds)
        axes.errorbar(*point, yerr=error, color=colour, marker=marker, capsize=3)
        axes.annotate(row.label, point, xytext=(8, 0), textcoords="offset points", va="center", color=colour)
    axes.set(xscale="log", xlabel="Sent by one replica over the run", ylabel=LOSS)
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.set_xlim(right=axes.get_xlim()[1] * 6)
    return figure


def sweep(rows: Sequence[Row], setting: str, name: str) -> Figure:
    figure, (axes,) = _panels(1, 5.0)
    for label in dict.fromkeys(row.label for row in rows):
        mine = [row for row in rows if row.label == label]
        colour, marker = LOOKS.get(mine[0].best.trial.method, DILOCO_LOOK)
        points = sorted((getattr(row.best.trial, setting), row.loss) for row in mine)
        style = ":" if mine[0].best.trial.method == "sparseloco" and label != SPARSE else "-"
        axes.plot(*zip(*points, strict=True), style, color=colour, marker=marker, label=label)
    values = sorted({getattr(row.best.trial, setting) for row in rows})
    axes.set(xscale="log", xlabel=name, ylabel=LOSS)
    axes.set_xticks(values, list(map(str, values)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.legend(frameon=False)
    return figure


def cosines(rows: Sequence[Row]) -> Figure:
    figure, panels = _panels(2)
    for axes, row in zip(panels, (row for row in rows if row.label in (LOCAL_MOMENTUM, SPARSE)), strict=True):
        for name, label, style in (
            ("cosine", "one replica's", "-"),
            ("cosine_of_mean", "the replicas' mean", "--"),
        ):
            axes.plot(row.best.series.get(name, []), style, label=label)
        axes.set(title=row.label, xlabel="Outer step", ylim=(-0.05, 1.05))
    panels[0].set_ylabel("Cosine with the global momentum")
    panels[0].legend(frameon=False)
    return figure


def ratings(played: Sequence[Played]) -> Figure:
    figure, (axes,) = _panels(1, 5.5)
    for (seat, name), style in zip(enumerate(RATED_NAMES.values()), ("-", "--", ":"), strict=True):
        by_window = list(zip(*(each.ratings[seat] for each in played), strict=True))
        axes.plot(list(map(fmean, by_window)), style, label=name)
        axes.fill_between(
            range(len(by_window)), list(map(min, by_window)), list(map(max, by_window)), alpha=0.15
        )
    axes.set(xlabel="Window", ylabel="Rating: the mean and range of the seeds")
    axes.legend(frameon=False)
    return figure


def figures(results: Results) -> Iterator[tuple[str, Figure]]:
    rows = results.rows
    if "headline" in rows:
        yield "loss-against-bytes", loss_against_bytes(rows["headline"])
        yield "cosine", cosines(rows["headline"])
    if "interval" in rows:
        yield "interval", sweep(rows["interval"], "sync_every", "Steps between syncs (H)")
    if "replicas" in rows:
        yield "replicas", sweep(rows["replicas"], "replicas", "Replicas")
    if "ratings" in results.played:
        yield "ratings", ratings(results.played["ratings"])
