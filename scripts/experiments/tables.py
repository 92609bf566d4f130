"""The results as Markdown, and every trial as CSV."""

import csv
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, stdev

from scripts.experiments import games
from scripts.experiments.games import Played
from scripts.experiments.results import Results
from scripts.experiments.studies import DDP, DILOCO, LOCAL_MOMENTUM, SPARSE
from scripts.experiments.trial import Row, Trial

RATED_NAMES = dict(zip(games.RATED, ("Twice the data", "Normal", "Three steps behind"), strict=True))


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (head, ["---"] * len(head), *rows))


def spread(values: Sequence[float], digits: int = 3) -> str:
    """The mean, and the standard deviation if there are several."""
    if not all(map(math.isfinite, values)):
        return "diverged"
    return f"{fmean(values):.{digits}f}" + (f" ± {stdev(values):.{digits}f}" if len(values) > 1 else "")


def size(count: float) -> str:
    power = min(max(int(math.log10(max(count, 1)) // 3), 0), 4)
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _loss(row: Row) -> str:
    return spread([outcome.loss for outcome in row.seeds])


def _message(row: Row) -> str:
    return size(row.best.sent / max(row.best.messages, 1))


def _settings(row: Row) -> str:
    """† marks a setting that was searched, and whose best value is the least or the most that was tried."""
    trial = row.best.trial
    shown = []
    names = {"lr": "lr", "outer_lr": "α" * (trial.sync_every > 1), "ahead": "ahead" * bool(trial.ahead)}
    for knob, name in names.items():
        value = getattr(trial, knob)
        tried = {getattr(each.trial, knob) for each in row.tried}
        if name:
            shown.append(f"{name} {value:.3g}{'†' * (len(tried) > 1 and value in (min(tried), max(tried)))}")
    return ", ".join(shown)


def headline(rows: Sequence[Row]) -> str:
    most = next(row.best.sent for row in rows if row.label == DDP)
    return table(
        ("Method", "Loss", "A message", "Sent in all", "Less than DDP", "Tuned"),
        (
            (
                r.label,
                _loss(r),
                _message(r),
                size(r.best.sent),
                f"{most / max(r.best.sent, 1):,.0f}×",
                _settings(r),
            )
            for r in rows
        ),
    )


def outer_rates(rows: Sequence[Row]) -> str:
    def tried(row: Row) -> str:
        outcomes = sorted(row.tried, key=lambda each: each.trial.outer_lr)
        return "; ".join(f"{spread([each.loss])} at {each.trial.outer_lr:.3g}" for each in outcomes)

    return table(
        ("Method", "Best loss", "By outer rate"),
        ((row.label, _loss(row), tried(row) if len(row.tried) > 1 else "") for row in rows),
    )


def sweep(rows: Sequence[Row], setting: str, name: str) -> str:
    cells = {
        (getattr(row.best.trial, setting), row.label): f"{_loss(row)} ({_settings(row)})" for row in rows
    }
    labels = list(dict.fromkeys(row.label for row in rows))
    values = sorted({value for value, _ in cells})
    return table(
        (name, *labels), ((value, *(cells.get((value, label), "") for label in labels)) for value in values)
    )


def recipes(rows: Sequence[Row]) -> str:
    def column(row: Row) -> str:
        trial = row.best.trial
        return f"{trial.replicas} replicas" + (f", {trial.wider} times as wide" if trial.wider > 1 else "")

    cells = {(row.label, column(row)): f"{_loss(row)} (lr {row.best.trial.lr:.3g})" for row in rows}
    columns = list(dict.fromkeys(map(column, sorted(rows, key=lambda row: row.best.trial.wider))))
    labels = dict.fromkeys(row.label for row in rows)
    return table(
        ("Recipe", *columns),
        ((label, *(cells.get((label, each), "") for each in columns)) for label in labels),
    )


def changes(rows: Sequence[Row]) -> str:
    """Against the first row."""
    return table(
        ("Variant", "Loss", "Change", "A message", "Trials", "Tuned"),
        (
            (r.label, _loss(r), f"{r.loss - rows[0].loss:+.3f}", _message(r), len(r.tried), _settings(r))
            for r in rows
        ),
    )


def cosines(rows: Sequence[Row]) -> str:
    def cells(row: Row) -> Iterator[str]:
        for name in ("cosine", "cosine_of_mean"):
            yield spread([fmean(each.series.get(name) or [math.nan]) for each in row.seeds], 2)

    return table(
        ("Accumulator", "One replica's", "The replicas' mean"),
        ((row.label, *cells(row)) for row in rows if row.label in (LOCAL_MOMENTUM, SPARSE)),
    )


def index_bits(rows: Iterable[Row]) -> str:
    """Over every outer step of the best trials that used the wire format."""
    by_k: dict[int, list[float]] = {}
    for row in rows:
        if row.label.startswith("SparseLoCo") and (bits := row.best.series.get("index_bits")):
            by_k.setdefault(row.best.trial.k, bits)
    return table(("k", "Index bits a value"), ((k, spread(by_k[k], 2)) for k in sorted(by_k)))


def ratings(played: Sequence[Played]) -> str:
    return table(
        ("Miner", "Last rating", "Share of pay", "Windows refused"),
        (
            (
                name,
                spread([each.ratings[seat][-1] for each in played], 1),
                spread([each.pay[seat] for each in played]),
                sum(each.refused[seat] for each in played),
            )
            for seat, name in enumerate(RATED_NAMES.values())
        ),
    )


def cheats(played: Sequence[Played]) -> str:
    honest = len(games.HONEST)
    alone = {each.game.seed: each.loss for each in played if each.game.field == games.HONEST}
    rows = []
    for field in dict.fromkeys(each.game.field for each in played):
        runs = [each for each in played if each.game.field == field]
        gathered = [sum(counts) for counts in zip(*(each.gathered for each in runs), strict=True)]
        rows.append(
            (
                ", ".join(f"`{name}`" for name in field[honest:]) or "None",
                spread([each.loss for each in runs]),
                ", ".join(f"{each.loss / alone[each.game.seed] - 1:+.2%}" for each in runs),
                f"{sum(gathered[honest:]) / sum(gathered):.1%}",
                f"{fmean(sum(each.pay[honest:]) for each in runs):.1%}",
            )
        )
    return table(
        ("Cheats", "Loss", "Against none, by seed", "Their share of the gathered", "Of the pay"), rows
    )


def sections(results: Results) -> Iterator[tuple[str, str]]:
    rows = results.rows
    played = results.played
    if "recipe" in rows:
        yield "Recipes, at equal tokens and bytes", recipes(rows["recipe"])
    if "long" in rows:
        yield "The presets' recipe against dense updates", changes(rows["long"])
    if "headline" in rows:
        yield "Loss against bytes", headline(rows["headline"])
        yield f"The cosine with {DILOCO}'s global momentum", cosines(rows["headline"])
    if "outer" in rows:
        yield "The outer rate", outer_rates(rows["outer"])
    if "interval" in rows:
        yield "Steps between syncs", sweep(rows["interval"], "sync_every", "H")
    if "replicas" in rows:
        yield "Replicas", sweep(rows["replicas"], "replicas", "R")
    if "ablations" in rows:
        yield "Ablations", changes(rows["ablations"])
    if "delay" in rows:
        yield "A window late", changes(rows["delay"])
    if coded := [*rows.get("headline", ()), *rows.get("ablations", ())]:
        yield "Index bits", index_bits(coded)
    if "ratings" in played:
        yield "Ratings under `paper`", ratings(played["ratings"])
    if "cheats" in played:
        yield "A third of the miners cheat", cheats(played["cheats"])


def markdown(results: Results) -> str:
    return "\n".join(f"## {title}\n\n{body}\n" for title, body in sections(results))


def trials(results: Results) -> str:
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow([*Trial.model_fields, "tuning_loss", "loss", "bytes_sent", "cpu_seconds"])
    for each in results.outcomes:
        figures = f"{each.tuning_loss:.4f}", f"{each.loss:.4f}", round(each.sent), each.seconds
        writer.writerow([*each.trial.model_dump().values(), *figures])
    return out.getvalue()
