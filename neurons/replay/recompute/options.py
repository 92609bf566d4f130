"""What `replay --recompute` is asked, and what it finds. These can be imported without torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gauntlet.evidence import Measurement
from gauntlet.policies import Policy
from neurons.replay.ranges import Ranges

Measure = Callable[[Policy], Measurement]  # It measures one window's draw under any policy.

TOLERANCE = 1e-5  # of a recomputed value, or of 1 if it is smaller


@dataclass(frozen=True, kw_only=True)
class RecomputeOptions:
    data_from: Sequence[str] = ()
    local_buckets: bool = False
    device: str = "auto"
    micro_batch: int | None = None
    tolerance: float = TOLERANCE


@dataclass
class Recomputed:
    tolerance: float
    largest_difference: float = 0.0  # in the tolerance's unit
    done: Ranges = field(default_factory=Ranges)
    gone: Ranges = field(default_factory=Ranges)
    first_gone: str | None = None  # what the first of those lacks
    cut_short: Ranges = field(default_factory=Ranges)  # the validator scored only the start of the draw
    other_norm: Ranges = field(default_factory=Ranges)  # it scored at the norm of an unrecorded step
    audits_repeated: int = 0
    audits_unchecked: int = (
        0  # all other results: those whose data is gone, and those that it did not compute
    )
    audits_gone: int = 0
    first_audit_gone: str | None = None  # what the first of those lacks
