"""Whom a validator had to score in a window, as far as its own record tells."""

from gauntlet import loss_score
from gauntlet.evidence import Code, Measurement
from neurons.protocol.records import Record
from neurons.protocol.windows import Timing
from neurons.records.verifier import Mismatch


def due(record: Record, timing: Timing) -> list[str]:
    """That of `Validator.draw`. An entry has slices only if its header passed."""
    committed = {entry.hotkey: entry for entry in record.evidence.entries if entry.committed}
    new_since = timing.window(record.window).open - record.policy.newcomer_windows * timing.window_blocks
    order = loss_score.order(
        {h: e.registered_at for h, e in committed.items()}, new_since, record.reveal_hash
    )
    liable = (h for h in order if committed[h].slices or committed[h].verdict.code is Code.UNSERVED)
    return loss_score.draw(liable, lambda hotkey: committed[hotkey].slices > 0, record.policy.scored)


def taken(record: Record, measurement: Measurement, drawn: list[str]) -> list[str]:
    """The start of the draw that the probe covers: a validator may run out of time, but not skip."""
    covered = {*(score.hotkey for score in measurement.scores), *measurement.no_shows}
    if undrawn := sorted(covered.difference(drawn)):
        raise Mismatch(record.window, f"{undrawn[0]} was scored or forfeits, but was not drawn", undrawn[0])
    passed = {entry.hotkey for entry in record.evidence.entries if entry.verdict.ok}
    for hotkey in drawn[: len(covered)]:
        if hotkey not in covered:
            raise Mismatch(record.window, f"{hotkey} was drawn, but left out", hotkey)
        if hotkey in passed and hotkey in measurement.no_shows:
            raise Mismatch(record.window, f"{hotkey} forfeits, although its update passed", hotkey)
        if hotkey not in passed and hotkey not in measurement.no_shows:
            raise Mismatch(record.window, f"{hotkey} was scored, although its update failed", hotkey)
    return drawn[: len(covered)]
