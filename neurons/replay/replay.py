"""Replay: fold one validator's records again, under its own rule and any others, and keep the accounts."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from gauntlet.audit import AuditRules
from gauntlet.evidence import Evidence
from gauntlet.payout import Payout
from gauntlet.policies import Policy
from gauntlet.policies.base import NotRecorded, Standings
from neurons.common.errors import UserError
from neurons.protocol.amendments import ManifestHistory
from neurons.protocol.records import Record
from neurons.records.sources import FolderReader, Source
from neurons.records.verified import VerifiedRecords
from neurons.records.verifier import Mismatch, RecordVerifier
from neurons.replay.accounts import Accounts
from neurons.replay.ranges import Ranges, Span
from neurons.replay.recompute.options import Measure, Recomputed, RecomputeOptions
from neurons.replay.rules import Pay, Rule
from neurons.replay.variants import Variant

if TYPE_CHECKING:
    from neurons.replay.recompute.recomputer import Recomputer


@dataclass
class Replay:
    """One validator's records of one run. After a mismatch, the accounts cover the windows before it."""

    folder: Path | str  # or a bucket's address, without its credentials
    accounts: Accounts = field(default_factory=Accounts)
    verifier: RecordVerifier | None = None
    mismatch: Mismatch | None = None
    outdated: list[int] = field(default_factory=list)  # windows in which it ignored an amendment
    windows: int = 0  # that were checked, summed or not
    summed: Ranges = field(default_factory=Ranges)
    variants: list[Variant] = field(default_factory=list)
    recomputed: Recomputed | None = None


@dataclass(frozen=True)
class Plan:
    rules: Sequence[Rule] = ()
    span: Span = field(default_factory=Span)  # the windows that are summed and recomputed
    recompute: RecomputeOptions | None = None
    # This is called for each summed window, with the recorded payout, that under each rule, and the
    # hotkeys that have mined so far.
    on_summed: Callable[[Record, Payout, Sequence[Payout], Container[str]], None] | None = None


def replay(folder: Path) -> Replay:
    return replay_source(FolderReader(folder), Plan())


def replay_source(source: Source, plan: Plan) -> Replay:
    """Carry out the whole plan in one pass. Raises UserError if a rule needs what was not recorded."""
    result = Replay(source.folder if isinstance(source, FolderReader) else source.name)
    try:
        records = VerifiedRecords(source)
        result.verifier = records.verifier
        result.variants = [Variant(rule, records.verifier.manifests) for rule in plan.rules]
        recomputer = None
        if plan.recompute:
            from neurons.replay.recompute.recomputer import Recomputer  # It loads torch.

            recomputer = Recomputer(plan.recompute, records)
            result.recomputed = recomputer.result
        for record, payout in records.advance():
            if record.number == 0 and records.verifier.origin:
                _start_from(result, records.verifier.origin.standings)
            if not plan.span.ends_before(record.window):
                _add_window(result, plan, recomputer, record, payout, records.verifier.manifests)
            result.windows += 1
            if record.proposed.revision < records.verifier.manifests.revision(record.window):
                result.outdated.append(record.window)
    except Mismatch as mismatch:
        result.mismatch = mismatch
    return result


def _start_from(result: Replay, standings: Standings) -> None:
    result.accounts.inherit(standings)
    for variant in result.variants:
        variant.accounts.inherit(standings)
        variant.payout = replace(variant.payout, standings=standings)


def _add_window(
    result: Replay,
    plan: Plan,
    recomputer: "Recomputer | None",
    record: Record,
    payout: Payout,
    manifests: ManifestHistory,
) -> None:
    wanted = record.window in plan.span
    measure = recomputer.check(record) if recomputer and wanted else None
    # A window that one rule cannot be tried on is summed for none, so that their shares compare.
    tried = []
    for variant in result.variants:
        pay = variant.pay(record, manifests)
        if wanted:
            _require_recorded(variant.rule, pay.policy, record, may_measure=recomputer is not None)
        tried.append(_fold_variant(variant, pay, record, payout.standings, measure))
    if recomputer:
        recomputer.note(record)
    if not (wanted and all(tried)):
        for accounts in result.accounts, *(variant.accounts for variant in result.variants):
            accounts.pass_over(record)
        return
    result.summed.add(record.window)
    result.accounts.add(record, payout)
    for variant in result.variants:
        variant.accounts.add(record, variant.payout, variant.policy)
    if plan.on_summed:
        plan.on_summed(record, payout, [variant.payout for variant in result.variants], result.accounts.mined)


def _require_recorded(rule: Rule, policy: Policy, record: Record, may_measure: bool) -> None:
    if _lacks_audits(policy, record):
        raise UserError(
            f"{rule.label} pays for audited work, but window {record.window} was recorded under "
            f"{record.policy.title}, which makes no audits, and --recompute cannot add them; try the rule in "
            "`gauntlet arena`, or name an earlier version, as in --policy hardened@3"
        )
    try:
        policy.evidence_for(record.evidence)
    except NotRecorded as missing:
        if not may_measure:
            raise UserError(
                f"{rule.label} needs what was not recorded in window {record.window}: {missing}. "
                "Add --recompute to measure that from the checkpoints and payloads"
            ) from missing


def _fold_variant(
    variant: Variant, pay: Pay, record: Record, recorded: Standings, measure: Measure | None
) -> bool:
    """Fold the record under the variant's rule. Returns False if the run's measurement or rule stood in."""
    if _lacks_audits(pay.policy, record):
        variant.stood_in.add(record.window)
        variant.fold(replace(pay, policy=record.policy), record.evidence, recorded)
        return False
    try:
        evidence: Evidence = pay.policy.evidence_for(record.evidence)
    except NotRecorded:
        if measure is None:
            variant.stood_in.add(record.window)
            variant.fold(pay, record.evidence, recorded)
            return False
        evidence = record.evidence.model_copy(update={"measurement": measure(pay.policy)})
    variant.fold(pay, evidence, recorded)
    return True


def _lacks_audits(policy: Policy, record: Record) -> bool:
    return isinstance(policy, AuditRules) and record.evidence.audits is None
