"""Whom a validator had to score in a window, as far as its own record tells."""

from gauntlet import scoring
from gauntlet.evidence import Code, Probe
from neurons.audit.ledger import Mismatch
from neurons.protocol.records import Record
from neurons.protocol.windows import Timing


def due(record: Record, timing: Timing) -> list[str]:
    """That of `Validator.draw`. An entry has slices only if its header passed."""
    sealed = {entry.hotkey: entry for entry in record.evidence.entries if entry.sealed}
    new_since = timing.window(record.window).open - record.policy.newcomer_windows * timing.window_blocks
    order = scoring.order({h: e.registered_at for h, e in sealed.items()}, new_since, record.reveal_hash)
    liable = (h for h in order if sealed[h].slices or sealed[h].verdict.code is Code.UNSERVED)
    return scoring.draw(liable, lambda hotkey: sealed[hotkey].slices > 0, record.policy.scored)


def taken(record: Record, probe: Probe, drawn: list[str]) -> list[str]:
    """The start of the draw that the probe covers: a validator may run out of time, but not skip."""
    covered = {*(score.hotkey for score in probe.scores), *probe.forfeits}
    if undrawn := sorted(covered.difference(drawn)):
        raise Mismatch(record.window, f"{undrawn[0]} was scored or forfeits, but was not drawn", undrawn[0])
    passed = {entry.hotkey for entry in record.evidence.entries if entry.verdict.ok}
    for hotkey in drawn[: len(covered)]:
        if hotkey not in covered:
            raise Mismatch(record.window, f"{hotkey} was drawn, but left out", hotkey)
        if hotkey in passed and hotkey in probe.forfeits:
            raise Mismatch(record.window, f"{hotkey} forfeits, although its update passed", hotkey)
        if hotkey not in passed and hotkey not in probe.forfeits:
            raise Mismatch(record.window, f"{hotkey} was scored, although its update failed", hotkey)
    return drawn[: len(covered)]
