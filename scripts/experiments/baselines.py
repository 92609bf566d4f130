"""The methods that SparseLoCo is compared with. No node runs them.

Shapes: P parameters, R replicas, G of them together, H steps, B sequences, T tokens.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from neurons.training import muon
from scripts.experiments import chunks
from scripts.experiments.network import Network
from scripts.experiments.trial import Trial

DILOCO_MOMENTUM = 0.9


class Method:
    """`state` and `series` hold all that lasts between rounds, so that a trial can stop and go on."""

    def __init__(self, network: Network, trial: Trial) -> None:
        self.network = network
        self.trial = trial
        self.together = min(network.scale.together, trial.replicas)
        self.params = network.first(trial.seed)
        self.state = {"params": self.params}
        self.series: dict[str, list[float]] = defaultdict(list)
        self.prepare()

    def prepare(self) -> None:
        pass

    def round(self, tokens_HRBT: Tensor, rates: Sequence[float]) -> float:
        """Train, exchange once and step. Returns the bytes that a replica sent."""
        raise NotImplementedError

    def model(self) -> Tensor:
        """With all that was sent applied."""
        return self.params

    def keep(self, name: str, *leading: int) -> Tensor:
        self.state[name] = self.params.new_zeros(*leading, len(self.params))
        return self.state[name]

    def optimizer(self, name: str, params_GP: Tensor) -> torch.optim.Optimizer:
        if self.trial.inner == "sgd":
            return torch.optim.SGD([params_GP])
        optimizer = torch.optim.AdamW([params_GP], betas=(0.9, 0.95), weight_decay=0.0, fused=True)
        self.state[f"{name}/step"] = self.params.new_zeros(())
        optimizer.state[params_GP] = {"step": self.state[f"{name}/step"]} | {
            moment: self.keep(f"{name}/{moment}", len(params_GP)) for moment in ("exp_avg", "exp_avg_sq")
        }
        if self.trial.inner == "muon":
            optimizer.state[params_GP][muon.MOMENTUM] = self.keep(f"{name}/{muon.MOMENTUM}", len(params_GP))
        return optimizer

    def descend(self, optimizer: torch.optim.Optimizer, tokens_GBT: Tensor, lr: float) -> None:
        (group,) = optimizer.param_groups
        (params_GP,) = group["params"]
        params_GP.grad = self.network.gradients(params_GP, tokens_GBT)
        group["lr"] = lr
        self.network.decay(params_GP, lr)
        if self.trial.inner == "muon":
            self._muon_step(params_GP, params_GP.grad, optimizer.state[params_GP][muon.MOMENTUM], lr)
        optimizer.step()
        optimizer.zero_grad()

    def _muon_step(self, params_GP: Tensor, gradients_GP: Tensor, momentum_GP: Tensor, lr: float) -> None:
        """The nodes' step on the hidden matrices. Their gradients are cleared, so AdamW leaves them alone."""
        params, gradients, momenta = map(self.network.named, (params_GP, gradients_GP, momentum_GP))
        for name in self.network.hidden:
            direction = muon.nesterov(gradients[name], momenta[name], self.trial.inner_momentum)
            params[name].sub_(muon.orthogonalized(direction, self.network.compute), alpha=lr)
            gradients[name].zero_()


class DDP(Method):
    """The mean of the replicas' gradients is the gradient of their batches joined."""

    def prepare(self) -> None:
        self.inner = self.optimizer("inner", self.params[None])

    def round(self, tokens_HRBT: Tensor, rates: Sequence[float]) -> float:
        self.descend(self.inner, tokens_HRBT.flatten(1, 2), *rates)
        return self.params.nbytes


class DeMo(Method):
    """arXiv 2411.19870: send the top k of each chunk's DCT out of a local momentum, and step by the sign.

    The transform is linear, so the momentum is kept transformed.
    """

    def prepare(self) -> None:
        self.momentum = self.network.named(self.keep("momentum", self.trial.replicas))

    def round(self, tokens_HRBT: Tensor, rates: Sequence[float]) -> float:
        (tokens_RBT,) = tokens_HRBT
        (lr,) = rates
        network = self.network
        bits = 0.0
        shared_GP = self.params.expand(self.together, -1)
        gradients_RP = torch.cat(
            [network.gradients(shared_GP, each) for each in tokens_RBT.split(self.together)]
        )
        network.decay(self.params, lr)
        params = network.named(self.params)
        for name, gradients in network.named(gradients_RP).items():
            spectra = chunks.dct(torch.stack([chunks.cut(gradient, 64) for gradient in gradients]))
            momentum_RNC = self.momentum[name].view(spectra.shape).flatten(2)
            momentum_RNC.mul_(self.trial.beta).add_(spectra.flatten(2), alpha=lr)
            _, count, size = momentum_RNC.shape
            index_RNK = momentum_RNC.abs().topk(k := min(self.trial.k, size), sorted=False).indices
            index_NS, value_NS = (
                t.transpose(0, 1).flatten(1) for t in (index_RNK, momentum_RNC.gather(2, index_RNK))
            )
            momentum_RNC.scatter_(2, index_RNK, 0.0)
            mean_NC = spectra.new_zeros(count, size).scatter_reduce(
                1, index_NS, value_NS, "mean", include_self=False
            )
            step = chunks.dct(mean_NC.view_as(spectra[0]), inverse=True)
            params[name] -= lr * chunks.join(step, network.shapes[name]).sign()
            bits += count * (32 * k + chunks.position_bits(size, k))
        return bits / 8


class Local(Method):
    """Each replica takes H steps alone. A subclass says what is sent, and how it is applied."""

    def prepare(self) -> None:
        self.local_GP = self.params.repeat(self.together, 1)
        groups = range(self.trial.replicas // self.together)
        self.inners = [self.optimizer(f"inner {group}", self.local_GP) for group in groups]
        self.global_momentum = self.keep("global momentum")

    def start(self, replica: int) -> Tensor:
        return self.params

    def deltas(self, tokens_HRBT: Tensor, rates: Sequence[float]) -> Iterator[tuple[int, Tensor]]:
        """θ − θ_local of each replica in turn. Meanwhile it follows the momentum that DiLoCo would hold."""
        self.global_momentum *= DILOCO_MOMENTUM
        for group, inner in enumerate(self.inners):
            members = range(group * self.together, (group + 1) * self.together)
            starts_GP = torch.stack([self.start(replica) for replica in members])
            self.local_GP.copy_(starts_GP)
            for tokens_RBT, lr in zip(tokens_HRBT, rates, strict=True):
                self.descend(inner, self.batches(tokens_RBT, members), lr)
            for replica, delta in zip(members, starts_GP.sub_(self.local_GP), strict=True):
                self.global_momentum += delta / self.trial.replicas
                yield replica, delta

    def work(self, replica: int) -> float:
        """Its batch, as a multiple of the mean one."""
        return 1.0 if not self.trial.uneven else 0.5 if replica < self.trial.replicas // 2 else 1.5

    def batches(self, tokens_RBT: Tensor, members: range) -> Tensor:
        """The sequences of one step for replicas that go together, and so do equal work."""
        _, batch, length = tokens_RBT.shape
        first, end = (int(batch * sum(map(self.work, range(n)))) for n in (members.start, members.stop))
        return tokens_RBT.flatten(0, 1)[first:end].view(len(members), -1, length)

    def compare(self, accumulators_RP: Tensor) -> None:
        def cosine(accumulator: Tensor) -> float:
            return float(cosine_similarity(accumulator, self.global_momentum, dim=0, eps=1e-20))

        self.series["cosine"].append(fmean(map(cosine, accumulators_RP)))
        self.series["cosine_of_mean"].append(cosine(accumulators_RP.mean(0)))


class DiLoCo(Local):
    """arXiv 2311.08105: Nesterov's momentum on the mean of dense updates."""

    def prepare(self) -> None:
        super().prepare()
        self.momentum = self.keep("momentum")

    def round(self, tokens_HRBT: Tensor, rates: Sequence[float]) -> float:
        mean = sum(delta for _, delta in self.deltas(tokens_HRBT, rates)) / self.trial.replicas
        self.momentum.mul_(self.trial.beta).add_(mean)
        self.params -= self.trial.outer_lr * (mean + self.trial.beta * self.momentum)
        return self.params.nbytes


class LocalMomentum(Local):
    """Each replica keeps its own momentum. Nesterov's rule is linear, so the steps are DiLoCo's."""

    def prepare(self) -> None:
        super().prepare()
        self.momentum_RP = self.keep("momentum", self.trial.replicas)

    def round(self, tokens_HRBT: Tensor, rates: Sequence[float]) -> float:
        beta = self.trial.beta
        total = torch.zeros_like(self.params)
        for replica, delta in self.deltas(tokens_HRBT, rates):
            total += delta + beta * self.momentum_RP[replica].mul_(beta).add_(delta)
        self.params -= self.trial.outer_lr * total / self.trial.replicas
        self.compare(self.momentum_RP)
        return self.params.nbytes
