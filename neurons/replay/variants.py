"""A what-if: the fold over a run's records under another rule. Verdicts and gather sets stay as recorded."""

from contextlib import suppress

from gauntlet.evidence import Audit, Evidence, Outcome
from gauntlet.payout import Payout, settle
from gauntlet.policies import Policy
from gauntlet.policies.base import NotRecorded, Standing, Standings
from gauntlet.policies.hardened_state import AuditState
from neurons.protocol.amendments import ManifestHistory
from neurons.protocol.records import Record
from neurons.replay.accounts import Accounts
from neurons.replay.ranges import Ranges
from neurons.replay.rules import Pay, Rule


class Variant:
    def __init__(self, rule: Rule, manifests: ManifestHistory) -> None:
        """Raises UserError if the rule cannot be tried on this run."""
        self.rule = rule
        self.notes = rule.check(manifests.revisions)
        self.accounts = Accounts()
        self.payout = Payout()  # of the last record
        self.stood_in = Ranges()  # windows in which the run's own measurement took the place of the rule's
        self.audits_never_made = 0  # that the rule draws, and the run did not
        self.policy: Policy | None = None  # the one that gave that payout
        self._pay: dict[int, Pay] = {}  # by revision

    def pay(self, record: Record, manifests: ManifestHistory) -> Pay:
        if (revision := record.proposed.revision) not in self._pay:
            pay = self.rule.under(manifests.revisions[revision])
            self._pay[revision] = Pay(self._fitted(pay.policy, record), pay.burn)
        return self._pay[revision]

    def fold(self, pay: Pay, evidence: Evidence, recorded: Standings) -> None:
        """`recorded` are the run's own standings after this window."""
        self.policy = pay.policy
        evidence = self._with_excuses(pay.policy, evidence, recorded)
        self.payout = settle(pay.policy, self.payout.standings, evidence, pay.burn)

    def _with_excuses(self, policy: Policy, evidence: Evidence, recorded: Standings) -> Evidence:
        """An audit that only this rule drew is excused, or all later pay would wait for it for ever."""
        if (audits := evidence.audits) is None:
            return evidence
        decided = {(result.hotkey, result.window) for result in audits.results}
        excuses = []
        for entry in evidence.entries:
            standing = self.payout.standings.get(entry.identity, Standing())
            for window in policy.pending_audits(standing):
                still_open = window in recorded[entry.identity].state(AuditState).pending
                if not still_open and (entry.hotkey, window) not in decided:
                    excuses.append(Audit(hotkey=entry.hotkey, window=window, outcome=Outcome.EXCUSED))
        self.audits_never_made += len(excuses)
        audits = audits.model_copy(update={"results": (*audits.results, *excuses)})
        return evidence.model_copy(update={"audits": audits})

    def _fitted(self, policy: Policy, record: Record) -> Policy:
        """Another policy takes the run's sample size, unless the validator measured for it with its own."""
        if "sample" in self.rule.changes or type(policy) is type(record.policy):
            return policy
        for measurement in record.evidence.measurement, *record.evidence.others:
            with suppress(NotRecorded):
                fitted = policy.model_copy(update={"sample": max(len(measurement.random_before), 1)})
                fitted.evidence_for(record.evidence)
                return fitted
        return policy
