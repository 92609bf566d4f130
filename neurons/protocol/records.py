"""A validator's signed account of each window, from which anyone can work out the pay again."""

from gauntlet.evidence import Count, Digest, Entry, Evidence, Frozen, Hotkey
from gauntlet.policies import Policy
from gauntlet.policies.base import Share
from neurons.protocol.documents import Signable
from neurons.protocol.steps import Step


class Link(Frozen):
    window: Count
    digest: Digest


class Record(Signable):
    KIND = "record"
    VERSION = 2  # it adds fields to the evidence, whose defaults are what version 1 meant
    MAX_BYTES = 16 * 2**20

    run: Digest
    validator: Hotkey
    number: Count  # of records before it
    window: Count
    previous: Link | None
    missed: tuple[Count, ...]  # the windows since then without a record; they penalise nobody

    data_seed: Digest
    seal_hash: Digest
    reveal_hash: Digest
    policy: Policy
    evidence: Evidence
    loss: float  # held out, of the model that the window started from
    proposed: Step
    winner: Digest | None

    weights: dict[Hotkey, Share]
    burned: Share

    @property
    def signer(self) -> str:
        return self.validator

    def entry(self, hotkey: str) -> Entry | None:
        return next((entry for entry in self.evidence.entries if entry.hotkey == hotkey), None)


class Tip(Signable):
    """Names the last record. Links point backwards, so without this the last ones could vanish unseen."""

    KIND = "tip"
    MAX_BYTES = 4096

    run: Digest
    validator: Hotkey
    first_window: Count  # there is no record before this one
    records: Count
    last: Link | None

    @property
    def signer(self) -> str:
        return self.validator
