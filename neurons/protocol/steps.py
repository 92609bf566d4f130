"""Outer steps, whose chain is the model's history."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import Field, model_validator

from gauntlet.schema import Count, Digest, Frozen, Hotkey
from neurons.protocol.documents import Document, sha256


class Contribution(Frozen):
    hotkey: Hotkey
    header: Digest  # as committed; the header names the payload's digest


class OuterStep(Document):
    """The updates that one outer step applies.

    It names no author, so validators that saw the same propose the same. Votes vouch for it.
    """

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


@dataclass(frozen=True, kw_only=True)
class Head:
    """A model, and the end of the history that led to it."""

    step: str  # the last step's digest; before the first, the run's id
    applied: int  # steps that had updates
    model: str  # the hash of the parameters
    window: int  # later steps are of later windows

    @classmethod
    def before(cls, step: OuterStep) -> Self:
        return cls(step=step.parent, applied=step.applied, model=step.model, window=step.window - 1)

    def extended(self, window: int, revision: int, updates: Sequence[Contribution] = ()) -> OuterStep:
        return OuterStep(
            parent=self.step,
            window=window,
            revision=revision,
            model=self.model,
            applied=self.applied,
            updates=tuple(updates),
        )

    def is_start_of(self, step: OuterStep) -> bool:
        return (self.step, self.model, self.applied) == (step.parent, step.model, step.applied)
