"""What must hold of the audits in each validator's records, and of the pay that waits for them."""

from collections import Counter

from gauntlet.audit import AuditRules
from gauntlet.evidence import Audit, Outcome
from gauntlet.payout import Payout
from gauntlet.policies.hardened_state import AuditState
from neurons.protocol.records import Record
from neurons.protocol.run import Run
from simulation.member import Member
from simulation.violation import Violation


class AuditChecker:
    def __init__(self, validator: Member) -> None:
        self.validator = validator
        self.world = validator.world
        self.outcomes = Counter[str]()
        self._passed: set[tuple[str, int]] = set()  # hotkeys and windows that are not yet paid
        self._last_missed = -1  # a window

    def check(self, run: Run, record: Record, payout: Payout, honest: list[Member]) -> None:
        """`payout` is that of this record."""
        if record.evidence.audits is None:
            return
        if record.missed:  # The run may have ended, and been taken up again by a rollback.
            self._last_missed = record.missed[-1]
        miners = {miner.hotkey: miner for miner in honest}
        for result in record.evidence.audits.results:
            self.outcomes[f"{result.outcome}{' (by the voters)' if result.from_voters else ''}"] += 1
            self._require_just(run, result, miners.get(result.hotkey))
            if result.outcome is Outcome.PASSED:
                self._passed.add((result.hotkey, result.window))
        states = {hotkey: standing.state(AuditState) for (hotkey, _), standing in payout.standings.items()}
        for hotkey in miners.keys() & states.keys():
            self._require_continuity(run, record, states[hotkey], miners[hotkey])
            self._require_results(run, record, states[hotkey], miners[hotkey])
        self._require_pay(record, states)

    def _require_just(self, run: Run, result: Audit, honest: Member | None) -> None:
        opened = run.manifests.window(result.window).open
        miner = honest.name if honest else result.hotkey
        what = f"{self.validator.name} recorded the audit of {miner} in window {result.window}"
        if result.outcome is Outcome.PASSED and (result.hotkey, result.window) in self.world.altered:
            raise Violation(f"{what} as passed, but that window was altered")
        if result.outcome is Outcome.FAILED and honest:
            raise Violation(f"{what} as failed, but it was honest: {result.reason}")
        if result.outcome is Outcome.UNSERVED and honest and honest.has_kept_states_since(opened):
            raise Violation(f"{what} as unserved, for no fault of the miner's own: {result.reason}")
        if (
            result.outcome is Outcome.EXCUSED
            and self._last_missed < result.window
            and self._could_audit(run, result.window)
        ):
            raise Violation(f"{what} as excused, though nothing kept it from that audit")

    def _require_continuity(self, run: Run, record: Record, state: AuditState, miner: Member) -> None:
        entry, since = record.entry(miner.hotkey), run.manifests.window(max(record.window - 1, 0)).open
        if state.restarted and entry and entry.verdict.ok and miner.has_kept_states_since(since):
            raise Violation(
                f"{self.validator.name} takes {miner.name} to have restarted in window {record.window}, "
                "for no fault of its own"
            )

    def _require_results(self, run: Run, record: Record, state: AuditState, miner: Member) -> None:
        """Where nothing is amiss, the next record after a draw has its result."""
        for window in state.pending:
            served = miner.has_kept_states_since(run.manifests.window(window).open)
            if window < record.window and served and self._could_audit(run, window):
                raise Violation(
                    f"{self.validator.name} has no result for the audit of {miner.name} in window {window} "
                    f"by window {record.window}, though nothing kept it from that audit"
                )

    def _require_pay(self, record: Record, states: dict[str, AuditState]) -> None:
        assert isinstance(record.policy, AuditRules)
        name = self.validator.name
        held = {claim.window for state in states.values() for claim in state.held}
        pending = {window for state in states.values() for window in state.pending}
        oldest = min(held, default=record.window)
        waits = any(window <= oldest for window in pending)
        if oldest < record.window and not waits and not any(state.settled for state in states.values()):
            raise Violation(f"{name} still holds the pay of window {oldest}, whose audits have results")
        if len(held) > record.policy.expiry_windows:
            raise Violation(f"{name} holds the pay of {len(held)} windows")
        for hotkey, state in states.items():
            if state.settled and (hotkey, state.settled.window) in self._passed:
                self.outcomes["paid"] += 1
                if not record.weights.get(hotkey):
                    raise Violation(
                        f"{name} paid nothing for window {state.settled.window}, which had passed"
                    )
        self._passed = {(hotkey, window) for hotkey, window in self._passed if window >= oldest}

    def _could_audit(self, run: Run, window: int) -> bool:
        """Whether it is fast, and it, the chain and the owner have been well since before that window."""
        since = run.manifests.window(max(window - 1, 0)).open
        well = self.validator.has_kept_states_since(since) and self.world.troubled_at < since
        is_fast = not self.validator.audit_step_blocks and self.validator.waited_for_upload_at < since
        return well and is_fast
