"""`--standings-from`: another validator's standings, worked out from its bucket."""

import math

from gauntlet.payout import settle
from neurons.chain import Chain
from neurons.common.errors import FormatError, Outage, UserError
from neurons.common.sanitize import sanitize
from neurons.protocol.commitments import Commitment, Kind
from neurons.protocol.run import Run
from neurons.protocol.snapshots import rows
from neurons.records.reader import RecordReader
from neurons.records.recovery import Recovery
from neurons.records.verifier import Mismatch, RecordVerifier
from neurons.storage import Store

REMEDY = "name another validator, or leave the option out to start the standings afresh"


class Bootstrap:
    def __init__(self, source: str, hotkey: str, chain: Chain, store: Store) -> None:
        """`source` is the other validator's hotkey, and `hotkey` is ours."""
        self.source = source
        self.hotkey = hotkey
        self.chain = chain
        self.store = store
        self._recovery: Recovery | None = None

    def before(self, run: Run, window: int) -> RecordVerifier | None:
        """The source's records, folded up to its tip or this window. None if it has no standings yet.

        Raises UserError if the source is of no use, and an Outage if it cannot be read just now.
        """
        if window == 0:  # Nobody has a record, and the source may not have named its bucket yet.
            self._require_registered()
            return None
        if self._recovery is None:
            reader = RecordReader(self.store, self._address(), run.id)
            self._recovery = Recovery(reader, RecordVerifier(run.signed, self.source), all_recent=False)
        verifier = self._recovery.verifier
        verifier.manifests = run.manifests
        try:
            self._fold(self._recovery, window)
            _require_usable(verifier)
        except (Mismatch, ArithmeticError, ValueError) as error:  # Signed figures can still be absurd.
            self._recovery = None
            raise self._refusal(f"has records that do not hold up ({sanitize(str(error))})") from error
        if not verifier.count:  # Its own origin may still change.
            self._recovery = None
        return verifier if verifier.count or verifier.origin else None

    def _fold(self, recovery: Recovery, window: int) -> None:
        if (tip := recovery.tip()) is None:
            self._recovery = None  # It may be moving to another bucket.
            raise Outage(f"--standings-from: {self.source} has no records of this run yet; wait, or {REMEDY}")
        if (tip.run, tip.validator) != (recovery.verifier.run, self.source):
            raise Mismatch(None, f"its tip is by {tip.validator} for run {tip.run[:16]}")
        end = tip.last.window + 1 if tip.last else 0
        # Its record of our own first window would count that window twice.
        for _ in recovery.advance(tip, min(end, window)):
            pass
        if (link := recovery.verifier.link) and link.window >= window:
            self._recovery = None
            raise Outage(f"--standings-from: the snapshot of {self.source} is of a later window than ours")
        if end <= window:
            recovery.verifier.require_reaches(tip)

    def _require_registered(self) -> None:
        if self.source == self.hotkey:
            raise self._refusal("is this validator's own hotkey")
        if self.source not in self.chain.metagraph(self.chain.finalized()).neurons:
            raise self._refusal("is not registered on this subnet")

    def _address(self) -> str:
        self._require_registered()
        slot = self.chain.commitments(self.chain.finalized()).get(self.source)
        try:
            commitment = Commitment.decode(slot.data if slot else b"")
        except FormatError as error:
            raise self._refusal("names no bucket on chain") from error
        if commitment.kind is Kind.UPDATE:
            raise self._refusal("is a miner")
        return commitment.address

    def _refusal(self, cause: str) -> UserError:
        return UserError(f"--standings-from: {self.source} {cause}; {REMEDY}")


def _require_usable(verifier: RecordVerifier) -> None:
    """Standings that break the rules must do so now, and not in our first record."""
    rows(verifier.payout.standings)
    if verifier.last:
        payout = settle(verifier.manifest.policy, verifier.payout.standings, verifier.last.evidence)
        if not math.isfinite(math.fsum([payout.burned, *payout.weights.values()])):
            raise ValueError("its standings give no weights")
