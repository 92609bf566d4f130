"""A small model and loop for the drop-in optimizer, and SparseLoCo written out by hand to judge it by."""

from io import BytesIO

import torch
from torch import nn

import sparseloco
from sparseloco.replicas import local
from tests.sparseloco.inputs import bits


def network(seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(20, 71), nn.Tanh(), nn.Linear(71, 1)).to(dtype)


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def sgd(model):
    # A power of two rounds alike with and without fused multiply-add, so shards match whole tensors.
    return torch.optim.SGD(model.parameters(), lr=2**-4)


def loss(model, replica, step):
    inputs = torch.randn(8, 20, generator=torch.Generator().manual_seed(1000 * replica + step))
    return (model(inputs.to(model[0].weight.dtype)) - 1).square().mean()


def train(model, optimizer, steps, replica=0):
    for step in steps:
        optimizer.zero_grad()
        loss(model, replica, step).backward()
        optimizer.step()


def held(model):
    return bits({name: local(param) for name, param in model.named_parameters()})


def saved(state):
    file = BytesIO()
    torch.save(state, file)
    return torch.load(BytesIO(file.getvalue()), weights_only=True)


class ByHand:
    """Every replica, in this process."""

    def __init__(self, replicas, inner=adam, dtype=torch.float32, k=64, beta=0.95, outer_lr=1.0, **options):
        self.models = [network(0, dtype) for _ in range(replicas)]
        self.model, self.inner, self.options = self.models[0], inner, options | {"lr": outer_lr}
        self.optimizers = [inner(model) for model in self.models]
        # Named by place, as the optimizer names them, so that the payloads are as long.
        self.synced = {str(n): p.detach().float().clone() for n, p in enumerate(self.model.parameters())}
        shapes = {name: tensor.shape for name, tensor in self.synced.items()}
        self.compressors = [sparseloco.Compressor(shapes, k, beta) for _ in range(replicas)]
        self.sent = [0] * replicas

    def interval(self, steps, absent=None):
        payloads = []
        for replica, model in enumerate(self.models):
            if replica != absent:
                start = [param.detach().float().clone() for param in model.parameters()]
                train(model, self.optimizers[replica], steps, replica)
                deltas = {str(n): start[n] - param.detach() for n, param in enumerate(model.parameters())}
                payloads.append(self.compressors[replica].compress(deltas))
                self.sent[replica] += len(payloads[-1])
        sparseloco.apply(self.synced, payloads, **self.options)
        for model in self.models:
            for param, synced in zip(model.parameters(), self.synced.values(), strict=True):
                param.detach().copy_(synced)
        return self

    def restart(self, replica):
        self.optimizers[replica] = self.inner(self.models[replica])
        self.compressors[replica].reset()
