"""`--standings-from`: another validator's standings, worked out from its bucket."""

import math

from neurons.audit.ledger import Ledger, Mismatch
from neurons.chain import Chain
from neurons.errors import Outage, UserError
from neurons.protocol.commitments import Commitment, Kind
from neurons.protocol.documents import FormatError
from neurons.protocol.snapshots import rows
from neurons.run import Run
from neurons.storage import Store
from neurons.text import plain
from neurons.validation.recovery import Recovery

REMEDY = "name another validator, or leave the option out to start the standings afresh"


class Inheritance:
    def __init__(self, source: str, heir: str, chain: Chain, store: Store) -> None:
        self.source, self.heir, self.chain, self.store = source, heir, chain, store
        self._recovery: Recovery | None = None

    def before(self, run: Run, window: int) -> Ledger | None:
        """The source's ledger, up to its tip or this window; None if it has no standings yet.

        Raises UserError if the source is of no use, and an Outage if it cannot be read just now.
        """
        if window == 0:  # nobody has a record, and the source may not have named its bucket yet
            self._require_registered()
            return None
        if self._recovery is None:
            self._recovery = Recovery(self.store, self._address(), Ledger(run.signed, self.source))
        ledger = self._recovery.ledger
        ledger.terms = run.terms
        try:
            self._fold(self._recovery, window)
            _try_out(ledger)
        except (Mismatch, ArithmeticError, ValueError) as error:  # a signature does not make figures sane
            self._recovery = None
            raise self._refusal(f"has records that do not hold up ({plain(str(error))})") from error
        if not ledger.count:  # its own origin may still change
            self._recovery = None
        return ledger if ledger.count or ledger.origin else None

    def _fold(self, recovery: Recovery, window: int) -> None:
        if (tip := recovery.tip()) is None:
            self._recovery = None  # it may be moving to another bucket
            raise Outage(f"--standings-from: {self.source} has no records of this run yet; wait, or {REMEDY}")
        if (tip.run, tip.validator) != (recovery.ledger.run, self.source):
            raise Mismatch(None, f"its tip is by {tip.validator} for run {tip.run[:16]}")
        end = tip.last.window + 1 if tip.last else 0
        # Its record of our own first window would count that window twice.
        recovery.advance(tip, min(end, window))
        if (link := recovery.ledger.link) and link.window >= window:
            self._recovery = None
            raise Outage(f"--standings-from: the snapshot of {self.source} is of a later window than ours")
        if end <= window:
            recovery.ledger.require_reaches(tip)

    def _require_registered(self) -> None:
        if self.source == self.heir:
            raise self._refusal("is this validator's own hotkey")
        if self.source not in self.chain.metagraph(self.chain.finalized()).neurons:
            raise self._refusal("is not registered on this subnet")

    def _address(self) -> str:
        self._require_registered()
        slot = self.chain.commitments(self.chain.finalized()).get(self.source)
        try:
            post = Commitment.decode(slot.data if slot else b"")
        except FormatError as error:
            raise self._refusal("names no bucket on chain") from error
        if post.kind is Kind.SEAL:
            raise self._refusal("is a miner")
        return post.address

    def _refusal(self, cause: str) -> UserError:
        return UserError(f"--standings-from: {self.source} {cause}; {REMEDY}")


def _try_out(ledger: Ledger) -> None:
    """Standings that break the rules must do so now, and not in our first record."""
    rows(ledger.payout.standings)
    if ledger.last:
        payout = ledger.settle(ledger.last.evidence)
        if not math.isfinite(math.fsum([payout.burned, *payout.weights.values()])):
            raise ValueError("its standings give no weights")
