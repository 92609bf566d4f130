"""Audits: which windows a validator does again, and how near the miner's result must be to its own.

The measuring is in `neurons/training/comparison.py`. No other miner's work enters into an audit.
"""

from typing import Annotated, Self

from pydantic import Field

from gauntlet import draws
from gauntlet.evidence import Audit, Code, Entry, Errors, Outcome
from gauntlet.schema import Frozen

# A miner may publish until the deadline. A download that had begun by then may take as long again, and so may
# a last one after it. The fourth part is for the validator's own work.
EXPIRY_DEADLINES = 4

Tolerance = Annotated[float, Field(gt=0, le=100)]


class AuditRules(Frozen):
    audit_rate: Annotated[float, Field(gt=0, le=1)] = 1.0  # the chance that a miner's window is drawn
    audit_windows: Annotated[int, Field(ge=1, le=64)] = 2  # that a drawn miner has to publish its states
    tolerance: Tolerance = 0.12  # for the state and the payload, and in nats for a step's loss
    tile_tolerance: Tolerance = 0.25  # for the payload's worst tile

    @property
    def expiry_windows(self) -> int:
        """After these, a validator gives up on an audit, and a miner deletes its states."""
        return EXPIRY_DEADLINES * self.audit_windows

    def scaled(self, factor: float) -> Self:
        """With tolerances that are this many times as wide."""
        names = "tolerance", "tile_tolerance"
        return self.model_copy(update={name: factor * getattr(self, name) for name in names})

    def is_drawn(self, hotkey: str, seed: str) -> bool:
        """`seed` is the hash of the window's reveal block, so all draw alike, and after the commitments."""
        return draws.number(seed, "audit", hotkey) < self.audit_rate * 2**64

    def fault(self, errors: Errors) -> str | None:
        """Why a repeated window does not match, if it does not."""
        checks = {
            "an inner step's loss": (errors.loss, self.tolerance),
            "the pseudo-gradient": (errors.pseudo_gradient, self.tolerance),
            "the optimizer's state": (errors.optimizer, self.tolerance),
            "the payload": (errors.payload, self.tolerance),
            "a tile of the payload": (errors.tile, self.tile_tolerance),
        }
        for what, (error, most) in checks.items():
            if error is None:
                return f"{what} was not compared"
            if error > most:
                return f"{what} differs from ours by {error:.3g}, where the limit is {most:g}"
        return None

    def result_fault(self, result: Audit, recorded_in: int) -> str:
        """What is wrong with a result that a record of this window holds, or nothing."""
        age = recorded_in - result.window
        matches = result.errors is not None and self.fault(result.errors) is None
        if matches != (result.outcome is Outcome.PASSED):
            return f"is {result.outcome}, which its errors do not give"
        if result.outcome is Outcome.UNSERVED and age < self.audit_windows:
            return "is unserved before its deadline"
        if result.outcome is Outcome.EXCUSED and age < self.expiry_windows:
            return "was given up before it had expired"
        return ""


def may_be_drawn(entry: Entry) -> bool:
    """Whether it committed to an update that could be paid, as far as that was fixed before the draw.

    A header that fails was committed before the draw. But a miner may hide one after it has seen the draw.
    """
    return entry.committed is not None and (entry.slices > 0 or entry.verdict.code is Code.UNSERVED)
