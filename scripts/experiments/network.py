"""A `transformers` Llama as a function of one flat vector, so that each method is a few lines.

Shapes: P parameters, G replicas that go together, B sequences, T tokens.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from neurons.training import model
from neurons.training.devices import Compute
from scripts.experiments.scale import Scale


class Network:
    def __init__(self, scale: Scale, compute: Compute) -> None:
        self.scale, self.compute = scale, compute
        self.spec = model.describe("llama", max_position_embeddings=scale.sequence_length, **scale.sizes)
        self.module = model.build(self.spec, compute.device)
        self.mask: Tensor | None = None
        if scale.together > 1:  # fused attention has no batching rule
            self.module.set_attn_implementation("eager")  # type: ignore[operator]
            inputs = scale.sequence_length - 1
            self.mask = torch.full((1, 1, inputs, inputs), -torch.inf, device=compute.device).triu(1)
        by_rank = sorted(self.module.named_parameters(), key=lambda item: -item[1].ndim)
        self.shapes = model.shapes(dict(by_rank))
        self.sizes = [param.numel() for _, param in by_rank]
        self.decayed = sum(param.numel() for _, param in by_rank if param.ndim > 1)  # these come first

    def first(self, seed: int) -> Tensor:
        return self.flat(model.seeded(self.spec, seed))

    def flat(self, named: model.Params) -> Tensor:
        return torch.cat([named[name].flatten() for name in self.shapes]).to(self.compute.device)

    def named(self, flat: Tensor) -> model.Params:
        """Views. Leading dimensions stay."""
        parts = zip(self.shapes.items(), flat.split(self.sizes, dim=-1), strict=True)
        return {name: part.unflatten(-1, shape) for (name, shape), part in parts}

    def gradients(self, params_GP: Tensor, tokens_GBT: Tensor) -> Tensor:
        """Of each replica's mean loss, clipped."""
        leaf_GP = params_GP.detach().requires_grad_()
        for part_GBT in tokens_GBT.to(leaf_GP.device).split(self.scale.micro_batch, dim=1):
            if len(leaf_GP) == 1:
                total = self._summed(self.named(leaf_GP.squeeze(0)), part_GBT[0])
            else:
                total = torch.vmap(self._summed)(self.named(leaf_GP), part_GBT).sum()
            (total / tokens_GBT.shape[1]).backward()
        assert leaf_GP.grad is not None
        norm_G1 = leaf_GP.grad.norm(dim=1, keepdim=True)
        return leaf_GP.grad.mul_((self.scale.max_grad_norm / (norm_G1 + 1e-6)).clamp(max=1.0))

    def decay(self, params: Tensor, lr: float) -> None:
        params[..., : self.decayed] *= 1 - lr * self.scale.weight_decay

    @torch.no_grad()
    def loss(self, params_P: Tensor, tokens_BT: Tensor) -> float:
        parts = tokens_BT.to(params_P.device).split(self.scale.micro_batch)
        return sum(float(self._summed(self.named(params_P), part)) for part in parts) / len(tokens_BT)

    def _summed(self, params: model.Params, tokens_BT: Tensor) -> Tensor:
        inputs = {"input_ids": tokens_BT[:, :-1], "attention_mask": self.mask, "use_cache": False}
        with self.compute.autocast():
            logits_BTV = torch.func.functional_call(self.module, params, kwargs=inputs).logits
        return len(tokens_BT) * F.cross_entropy(logits_BTV.flatten(0, 1).float(), tokens_BT[:, 1:].flatten())
