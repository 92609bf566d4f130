"""SparseLoCo by the compressor and the outer step that nodes use, and the variants of the ablations."""

from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

import sparseloco
from gauntlet import draws
from scripts.experiments import chunks
from scripts.experiments.baselines import Local


class SparseLoCo(Local):
    def prepare(self) -> None:
        super().prepare()
        trial = self.trial
        self.error_RP = self.keep("error", self.trial.replicas)
        self.compressor = sparseloco.Compressor(
            self.network.shapes, trial.k, trial.beta, device=self.params.device
        )

    def round(self, tokens_HRBT: Tensor, rates: Sequence[float]) -> float:
        payloads = [self.compress(replica, delta) for replica, delta in self.deltas(tokens_HRBT, rates)]
        self.step(payloads)
        self.compare(self.error_RP)
        frame = sparseloco.Payload(payloads[0], self.compressor.layout).frame
        self.series["index_bits"].append(
            float(8 * (frame.ends - frame.starts).sum() / frame.counts.sum()) - 2
        )
        return fmean(map(len, payloads))

    def compress(self, replica: int, delta: Tensor) -> bytes:
        self.compressor.error = self.network.named(self.error_RP[replica])
        weight = self.work(replica) if self.trial.uneven == "weighted" else 1.0
        return self.compressor.compress(self.network.named(weight * delta))

    def step(self, payloads: list[bytes]) -> None:
        self.apply(self.target(), payloads)

    def apply(self, params: Tensor, payloads: list[bytes]) -> None:
        sparseloco.apply(self.network.named(params), payloads, self.trial.outer_lr, mean=self.trial.mean)

    def target(self) -> Tensor:
        """What this round's step is subtracted from."""
        return self.params


class OuterMomentum(SparseLoCo):
    """Nesterov's momentum on the agreed step. Every node could keep it, so it costs no bytes."""

    def prepare(self) -> None:
        super().prepare()
        self.momentum = self.keep("momentum")

    def step(self, payloads: list[bytes]) -> None:
        change = torch.zeros_like(self.params)
        self.apply(change, payloads)
        self.momentum.mul_(self.trial.momentum).add_(change)
        self.params += change + self.trial.momentum * self.momentum


class Late(SparseLoCo):
    """A window trains while the last one's payloads travel, so its start lacks the last step."""

    def prepare(self) -> None:
        super().prepare()
        self.pending = self.keep("pending")
        if self.trial.late != "plain":
            self.own_RP = self.keep("own", self.trial.replicas)

    def start(self, replica: int) -> Tensor:
        return (
            self.params
            if self.trial.late == "plain"
            else self.params - self.trial.ahead * self.own_RP[replica]
        )

    def compress(self, replica: int, delta: Tensor) -> bytes:
        payload = super().compress(replica, delta)
        if self.trial.late == "payload":
            self.own_RP[replica] = self.network.flat(sparseloco.decompress(payload, self.network.shapes))
        elif self.trial.late == "delta":
            self.own_RP[replica] = delta
        return payload

    def target(self) -> Tensor:
        self.params += self.pending
        return self.pending.zero_()

    def model(self) -> Tensor:
        return self.params + self.pending


class Variant(Local):
    """Other bits, other chunks or Random-k. Its bytes are an ideal code's, with no header."""

    def prepare(self) -> None:
        super().prepare()
        self.error_RP = self.keep("error", self.trial.replicas)

    def round(self, tokens_HRBT: Tensor, rates: Sequence[float]) -> float:
        trial = self.trial
        total = torch.zeros_like(self.params)
        size = 0.0
        seed = draws.number(str(trial.seed), "random-k", len(self.series["sent"]))
        random = torch.Generator().manual_seed(seed) if trial.random else None
        totals = self.network.named(total)
        for replica, delta in self.deltas(tokens_HRBT, rates):
            for name, error in self.network.named(
                self.error_RP[replica].mul_(trial.beta).add_(delta)
            ).items():
                sent, cost = chunks.sparsify(error, trial.k, trial.bits, trial.side, random)
                error -= sent
                totals[name] += sent
                size += cost
        self.params -= trial.outer_lr * total / trial.replicas
        return size / trial.replicas
