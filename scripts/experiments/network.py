"""A `transformers` Llama as a function of one flat vector, so that each method is a few lines.

Shapes: P parameters, G replicas that go together, B sequences, T tokens.
"""

import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo.exc import ShortenTraceback
from torch.fx.experimental.proxy_tensor import make_fx

from neurons.training import model, muon
from neurons.training.devices import DeviceConfig
from scripts.experiments.scale import Scale

Kernel = Callable[[Tensor, Tensor], Tensor]


class Network:
    def __init__(self, scale: Scale, compute: DeviceConfig) -> None:
        self.scale = scale
        self.compute = compute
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
        self.hidden = list(muon.hidden_matrices(self.module))
        self.compiles = scale.compiled
        self.kernels: dict[torch.Size, Kernel] = {}  # by the shape of the tokens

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
        inputs = params_GP.detach().contiguous(), tokens_GBT.to(params_GP.device).contiguous()
        if tokens_GBT.shape not in self.kernels:
            self.kernels[tokens_GBT.shape] = self._compiled(*inputs) if self.compiles else self._gradients
        return self.kernels[tokens_GBT.shape](*inputs)

    def _compiled(self, *inputs: Tensor) -> Kernel:
        """Traced first, so that the compiler sees one graph of plain operations."""
        graph = make_fx(lambda params, tokens: self._gradients(params, tokens))(*inputs)  # takes no method
        kernel: Kernel = torch.compile(graph, dynamic=False)
        try:
            kernel(*inputs)
        except ShortenTraceback:  # what a failed backend raises
            print("torch.compile failed, perhaps for lack of g++; trials will be slower", file=sys.stderr)
            self.compiles = False
            return self._gradients
        return kernel

    def _gradients(self, params_GP: Tensor, tokens_GBT: Tensor) -> Tensor:
        gradient = torch.func.grad(self._summed)
        total_GP = torch.zeros_like(params_GP)
        for part_GBT in tokens_GBT.split(self.scale.micro_batch, dim=1):
            if len(params_GP) == 1:
                named = gradient(self.named(params_GP[0]), part_GBT[0])
            else:
                named = torch.vmap(gradient)(self.named(params_GP), part_GBT)
            total_GP += torch.cat([each.reshape(len(params_GP), -1) for each in named.values()], dim=1)
        mean_GP = total_GP / tokens_GBT.shape[1]
        norm_G1 = mean_GP.norm(dim=1, keepdim=True)
        return mean_GP.mul_((self.scale.max_grad_norm / (norm_G1 + 1e-6)).clamp(max=1.0))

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
