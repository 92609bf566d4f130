"""Steps, which are the model's history."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from gauntlet.evidence import Count, Digest, Frozen, Hotkey
from neurons.protocol.documents import Document, sha256


class Contribution(Frozen):
    hotkey: Hotkey
    header: Digest  # as sealed; it names the payload's digest


class OuterStep(Document):
    """It names no author, so validators that saw the same propose the same. Votes vouch for it."""

    KIND = "step"
    MAX_BYTES = 2**18

    parent: Digest  # the first step's parent is the run's id
    window: Count
    revision: Count = 0  # of the manifest
    model: Digest  # the hash of the model that it starts from
    applied: Count  # how many earlier steps had updates
    updates: Annotated[tuple[Contribution, ...], Field(max_length=1024)]  # in the order of summing

    @model_validator(mode="after")
    def _one_step_a_window(self) -> Self:
        if self.applied > self.window:
            raise ValueError(f"{self.applied} steps cannot come before window {self.window}")
        return self

    @property
    def digest(self) -> str:
        return sha256(self.encode())

    @property
    def applied_after(self) -> int:
        return self.applied + 1 if self.updates else self.applied
