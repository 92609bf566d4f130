"""One training run of a set, and what it gave."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from gauntlet.schema import Frozen
from neurons.protocol.documents import sha256
from sparseloco.aggregate import Mean


class Trial(Frozen):
    method: Literal["ddp", "demo", "diloco", "local_momentum", "sparseloco"]
    lr: float
    seed: int = 0
    replicas: int = 8
    sync_every: int = 1  # H
    inner: Literal["adamw", "muon", "sgd"] = "adamw"
    inner_momentum: float = 0.95  # Muon's
    outer_lr: float = 1.0
    beta: float = 0.0  # the outer momentum, or the decay of the error feedback
    k: int = 4096  # values sent of every 4096
    mean: Mean = "all"
    momentum: float = 0.0  # Nesterov's, on SparseLoCo's agreed step
    # Half of the replicas have three times the others' batch. The mean may weight them by it.
    uneven: Literal["equal", "weighted"] | None = None
    # The recipe's trials have a length and a size of their own: see `Scale.of`.
    outer_steps: int | None = None
    wider: int = 1
    # The wire format has only the defaults of these three.
    bits: int = 2
    side: int | None = 64  # of a chunk; None for whole tensors
    random: bool = False  # Random-k
    # Each step is applied a window late. A replica may start ahead by a share of its own last work.
    late: Literal["plain", "payload", "delta"] | None = None
    ahead: float = 0.0

    def but(self, **changes: Any) -> "Trial":
        return Trial(**self.model_dump() | changes)

    @property
    def key(self) -> str:
        return f"{self.method}-{sha256(self.model_dump_json(exclude_defaults=True).encode())[:12]}"


class Outcome(BaseModel):
    """Losses are in nats a token, and infinite if training diverged."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    trial: Trial
    tuning_loss: float  # chooses between trials
    loss: float  # on other held-out sequences, and the one that is reported
    sent: float  # bytes, by one replica over the run
    messages: int
    series: dict[str, list[float]]
    seconds: float  # of CPU

    def __str__(self) -> str:
        settings = " ".join(f"{k}={v}" for k, v in self.trial.model_dump(exclude_defaults=True).items())
        return f"{self.loss:.3f} in {self.seconds:.0f} s  {settings}"


class Row(BaseModel):
    label: str
    tried: list[Outcome]  # the search, on seed 0
    seeds: list[Outcome]  # its best, and that on other seeds

    @property
    def best(self) -> Outcome:
        return self.seeds[0]

    @property
    def loss(self) -> float:
        return sum(outcome.loss for outcome in self.seeds) / len(self.seeds)
