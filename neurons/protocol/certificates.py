"""Final steps, and the voters' signatures that prove them to someone who did not see the vote."""

from collections.abc import Iterable, Mapping
from typing import Annotated

from pydantic import Field

from gauntlet.schema import Count, Digest, Frozen, Hotkey
from neurons.protocol.amendments import ManifestHistory
from neurons.protocol.documents import Document, is_signed, sha256
from neurons.protocol.manifest import MAX_VOTERS


def is_majority(hotkeys: Iterable[str], voters: Mapping[str, int]) -> bool:
    """Whether they hold over half of all the voters' weight."""
    return 2 * sum(voters.get(hotkey, 0) for hotkey in set(hotkeys)) > sum(voters.values())


class FinalStep(Frozen):
    """A step that has won, or that the owner has gone back to."""

    step: Digest  # before the first, the run's id
    window: Annotated[int, Field(ge=-1, lt=2**31)]  # it became the head as this window closed
    applied: Count  # steps with updates, this one among them


class Result(Document):
    """What a voter signs once it has seen a step win, and has applied it."""

    KIND = "result"
    MAX_BYTES = 4096

    run: Digest
    revision: Count  # whose voters sign it
    final: FinalStep
    model: Digest  # the hash of the parameters after the step

    @property
    def digest(self) -> str:
        return sha256(self.encode())

    @property
    def rank(self) -> tuple[int, int]:
        """A later revision comes first, since it may have removed voters or rolled steps back."""
        return self.revision, self.final.window

    def voters(self, manifests: ManifestHistory) -> dict[str, int]:
        """Who may sign it. Nobody speaks for a window after their revision has ended."""
        if not manifests.ever_held(self.revision) or manifests.revision(self.final.window) > self.revision:
            return {}
        return manifests.revisions[self.revision].voters


class Certificate(Frozen):
    result: Result
    signatures: Annotated[dict[Hotkey, Annotated[str, Field(max_length=128)]], Field(max_length=MAX_VOTERS)]

    def valid_signatures(self, manifests: ManifestHistory) -> dict[str, str]:
        voters, digest = self.result.voters(manifests), self.result.digest
        return {
            hotkey: signature
            for hotkey, signature in self.signatures.items()
            if hotkey in voters and is_signed(digest, signature, hotkey)
        }

    def is_complete(self, manifests: ManifestHistory) -> bool:
        """Whether a majority has signed. The signatures must have been checked."""
        return is_majority(self.signatures, self.result.voters(manifests))


class Certificates(Document):
    """A validator's last complete certificate, and a later one for which it still collects signatures."""

    KIND = "certificates"
    MAX_BYTES = 2**17

    certificates: Annotated[tuple[Certificate, ...], Field(max_length=2)]
