"""A study's results, as Markdown."""

from collections.abc import Callable, Iterator, Sequence

from gauntlet.evidence import Errors
from scripts.audit_margins.study import RULES, Result

TOLERANCES = {
    "loss": RULES.tolerance,
    "pseudo_gradient": RULES.tolerance,
    "optimizer": RULES.tolerance,
    "payload": RULES.tolerance,
    "tile": RULES.tile_tolerance,
}


def used(result: Result) -> float:
    """The largest of its errors, each as a share of its tolerance. An audit fails above 1."""
    return max(float(error) / TOLERANCES[name] for name, error in result.errors if error is not None)


def report(results: Sequence[Result]) -> Iterator[str]:
    honest = [result for result in results if result.is_honest]
    cheats = [result for result in results if not result.is_honest]
    yield "`used` is an audit's largest error as a share of its tolerance, so it fails above 1."
    yield "\nHonest audits, with the worst error of each kind:\n"
    yield from _honest_table("case", honest, lambda result: result.case)
    yield ""
    yield from _honest_table("machines", honest, lambda result: result.miner)
    yield "\nCheats, with the errors of the one that came nearest to passing:\n"
    yield from _cheats_table("case", cheats, lambda result: result.case)
    yield ""
    yield from _cheats_table("cheat", cheats, lambda result: result.miner)

    failed = [result for result in honest if result.fault]
    passed = [result for result in cheats if not result.fault]
    yield ""
    for result in failed:
        yield f"Failed: {place(result)}: {result.fault}."
    for result in passed:
        yield f"Passed: {place(result)}: it used {used(result):.2f}."
    differing = sum(result.errors.loss > 0 for result in honest)
    yield (
        f"{len(failed)} of {len(honest):,} honest audits failed. In {differing:,} of them, the two sides' "
        f"losses differed. {len(passed)} of {len(cheats):,} cheats passed."
    )
    yield (
        f"The worst honest audit used {max(map(used, honest)):.2f} of a tolerance, "
        f"and the best cheat {min(map(used, cheats)):.2f}."
    )


def place(result: Result) -> str:
    return f"{result.miner} in window {result.window} of {result.case}, on {result.text}, seed {result.seed}"


def _honest_table(title: str, results: Sequence[Result], key: Callable[[Result], str]) -> Iterator[str]:
    yield from _heading(title, "audits", "failed")
    for name, group in _groups(results, key).items():
        worst = {kind: max(getattr(result.errors, kind) or 0.0 for result in group) for kind in TOLERANCES}
        failed = sum(result.fault is not None for result in group)
        yield _row(name, len(group), failed, *_cells(Errors(**worst)), f"{max(map(used, group)):.2f}")


def _cheats_table(title: str, results: Sequence[Result], key: Callable[[Result], str]) -> Iterator[str]:
    yield from _heading(title, "cheats", "passed")
    for name, group in _groups(results, key).items():
        best = min(group, key=used)
        passed = sum(result.fault is None for result in group)
        yield _row(name, len(group), passed, *_cells(best.errors), f"{used(best):.2f}")


def _groups(results: Sequence[Result], key: Callable[[Result], str]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return groups


def _heading(*titles: str) -> Iterator[str]:
    columns = *titles, *TOLERANCES, "used"
    yield _row(*columns)
    yield _row(*["---"] * len(columns))


def _cells(errors: Errors) -> list[str]:
    return ["-" if error is None else f"{error:.3f}" for _, error in errors]


def _row(name: str, *cells: object) -> str:
    return f"| {name:18} | " + " | ".join(f"{cell!s:>6}" for cell in cells) + " |"
