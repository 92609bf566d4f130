"""Amendments: the owner's signed changes to a running run, and the terms that hold in each window."""

from bisect import bisect_right
from itertools import pairwise
from typing import Annotated, Self

from pydantic import Field, ValidationError, model_validator

from gauntlet.evidence import Count, Digest, Frozen, Hotkey
from gauntlet.policies import Policy
from gauntlet.policies.base import Share
from neurons.protocol.documents import FormatError, Signable, Signed
from neurons.protocol.manifest import Kept, Manifest, Whole
from neurons.protocol.windows import Phases, Timing, Window

# An amendment made in window w starts no sooner than w + 2. So a node that read them in w knows w + 1.
NOTICE_WINDOWS = 2


class Amendment(Frozen):
    """All that can be amended, as it holds from `window` on."""

    window: Count
    policy: Policy
    burn: Share
    inner_steps: Whole  # H
    k: Kept
    phases: Phases

    @classmethod
    def restating(cls, manifest: Manifest, window: int) -> Self:
        return cls(
            window=window,
            policy=manifest.policy,
            burn=manifest.burn,
            inner_steps=manifest.inner.steps,
            k=manifest.outer.k,
            phases=manifest.timing.phases,
        )

    def applied_to(self, manifest: Manifest) -> Manifest:
        """Raises ValidationError if the result is no manifest, as when its data is too little for H."""
        changes = {
            "policy": self.policy,
            "burn": self.burn,
            "inner": manifest.inner.model_copy(update={"steps": self.inner_steps}),
            "outer": manifest.outer.model_copy(update={"k": self.k}),
        }
        # The start is moved, even to before block 0, so that this window still opens as the last one closes.
        start = manifest.timing.window(self.window).open - self.window * self.phases.window_blocks
        timing = Timing(start_block=0, **dict(self.phases)).model_copy(update={"start_block": start})
        return Manifest.model_validate(dict(manifest) | changes | {"timing": timing})


class Amendments(Signable):
    """All of a run's, in one document that only grows. The nth makes revision n."""

    KIND = "amendments"
    MAX_BYTES = 2**20

    run: Digest
    owner: Hotkey
    changes: Annotated[tuple[Amendment, ...], Field(max_length=1000)]

    @property
    def signer(self) -> str:
        return self.owner

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if any(later.window < earlier.window for earlier, later in pairwise(self.changes)):
            raise ValueError("an amendment starts before the one that it follows")
        return self


class Terms:
    """A manifest in each of its revisions. A revision's timing holds only for the windows under it."""

    def __init__(self, manifest: Signed[Manifest], amendments: Signed[Amendments] | None = None) -> None:
        """Raises FormatError if the amendments are not this manifest's."""
        self.changes = amendments.doc.changes if amendments else ()
        if amendments and (amendments.doc.run, amendments.doc.owner) != (manifest.digest, manifest.doc.owner):
            raise FormatError("the amendments are for another run, or by another owner")
        self.revisions = [manifest.doc]
        for change in self.changes:
            try:
                self.revisions.append(change.applied_to(self.revisions[-1]))
            except ValidationError as error:
                cause = error.errors()[0]["msg"].removeprefix("Value error, ")
                raise FormatError(f"amendment {len(self.revisions)} cannot hold: {cause}") from error
        self._firsts = [change.window for change in self.changes]
        self._opens = [self.window(number).open for number in self._firsts]

    def revision(self, window: int) -> int:
        return bisect_right(self._firsts, window)

    def window(self, number: int) -> Window:
        return self.revisions[self.revision(number)].timing.window(number)

    def at(self, block: int) -> Window:
        """The window that is open at this block; before the start, the first."""
        return self.window(self.revisions[bisect_right(self._opens, block)].timing.at(block).number)

    def norm_bounds(self, revision: int, applied: int, values: int) -> tuple[float, float]:
        """Error feedback outlasts an amendment that lowers H, so the top goes by the largest H so far."""
        manifest = self.revisions[revision]
        least, most = manifest.norm_bounds(applied, values)
        longest = max(earlier.inner.steps for earlier in self.revisions[: revision + 1])
        return least, most * (longest / manifest.inner.steps)
