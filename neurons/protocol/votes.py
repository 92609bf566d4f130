"""A voter's signed vote. It reaches miners sooner than the vote on chain, which alone decides."""

from gauntlet.schema import Digest, Hotkey
from neurons.protocol.documents import Signable
from neurons.protocol.steps import OuterStep


class Vote(Signable):
    KIND = "vote"
    MAX_BYTES = OuterStep.MAX_BYTES + 1024

    run: Digest
    voter: Hotkey
    step: OuterStep

    @property
    def signer(self) -> str:
        return self.voter
