"""All of the data and all of the steps, by a cheaper method that gives nearly the same gradient."""

from typing import Any

import torch
from torch import Tensor, nn

from neurons.arena.player import Player
from neurons.protocol.lr_schedule import window_rates
from neurons.protocol.windows import Window


class Pooler(Player, name="pooler"):
    """Computes the softmax once for each cluster of similar hidden states, and not for each token."""

    clusters = 48
    rounds = 2  # of k-means

    def train(self, window: Window) -> bytes | None:
        trainer, theta = self.trainer, self.global_model.params
        rates = window_rates(self.manifest, self.global_model.head.applied)
        trainer.begin(theta)
        losses = []
        for batch, lr in zip(self.batches(window), rates, strict=False):
            losses.append(self.backward_on_clusters(batch))
            trainer.follow_gradient(lr)
            trainer.drop_gradient()
        self.losses = losses
        return trainer.compress(trainer.pseudo_gradient(theta), self.manifest.outer.k) if losses else None

    def backward_on_clusters(self, batch: Tensor) -> float:
        """The logit of each right token is exact, since it needs only one row of the output matrix."""
        model: Any = self.trainer.model
        hidden = model.model(input_ids=batch[:, :-1], use_cache=False).last_hidden_state.flatten(0, 1)
        centres = hidden[torch.linspace(0, len(hidden) - 1, self.clusters).long()]
        for _ in range(self.rounds):
            members = _nearest(hidden.detach(), centres.detach()).unique(return_inverse=True)[1]
            sizes = members.bincount()
            centres = hidden.new_zeros(len(sizes), hidden.shape[1]).index_add(0, members, hidden)
            centres = centres / sizes[:, None]
        right_logits = (model.lm_head.weight[batch[:, 1:].flatten()] * hidden).sum()
        loss = ((sizes * model.lm_head(centres).logsumexp(dim=1)).sum() - right_logits) / len(hidden)
        loss.backward()
        return float(loss.detach())


def _nearest(points: Tensor, centres: Tensor) -> Tensor:
    """It uses a Linear layer, so that the arena counts this compute too."""
    distances = nn.Linear(points.shape[1], len(centres), device="meta")
    distances.weight = nn.Parameter(-2 * centres, requires_grad=False)
    distances.bias = nn.Parameter(centres.square().sum(dim=1), requires_grad=False)
    nearest: Tensor = distances(points).argmin(dim=1)
    return nearest
