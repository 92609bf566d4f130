"""A model of which each rank holds a shard, and passes over a batch that the ranks divide."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from neurons.protocol.manifest import ModelSpec
from neurons.training import model
from neurons.training.devices import DeviceConfig
from neurons.training.factory import tuned
from sparseloco.sharded import Shards


class Network:
    """Every method is collective. Its parameters are not set until a checkpoint is loaded."""

    def __init__(self, spec: ModelSpec, micro_batch: int, device_config: DeviceConfig) -> None:
        self.micro_batch, self.device_config = micro_batch, device_config
        self.module = _sharded(tuned(_without_values(spec), device_config), device_config)
        shapes = {name: param.shape for name, param in self.module.named_parameters()}
        self.shards = Shards(shapes, device=device_config.device)
        # FSDP settles where its shards lie in its first pass. Its shape is not worth compiling for.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            for shard in self._local().values():
                shard.zero_()
            self.token_losses(torch.zeros(1, 2, dtype=torch.int64))
        self.params = self._local()

    def grads(self) -> model.Params:
        named = self.module.named_parameters()
        return {name: p.grad.to_local() for name, p in named if isinstance(p.grad, DTensor)}

    @torch.no_grad()
    def token_losses(self, tokens_BT: Tensor) -> Tensor:
        losses_BT = torch.zeros(len(tokens_BT), tokens_BT.shape[1] - 1, device=self.device_config.device)
        for rows, part in self._parts(tokens_BT):
            losses_BT[rows] = model.token_losses(self.module, part, self.device_config)[: len(rows)]
        return self.summed(losses_BT)

    def backward(self, tokens_BT: Tensor) -> float:
        """As `model.backward`."""
        self.module.zero_grad()
        total = torch.zeros((), device=self.device_config.device)
        for rows, part in self._parts(tokens_BT):
            loss = model.sequence_losses(self.module, part, self.device_config)[: len(rows)].sum() / len(
                tokens_BT
            )
            (loss * self.shards.size).backward()  # FSDP takes the mean over ranks
            total += loss.detach()
        return self.summed(total).item()

    def summed(self, values: Tensor) -> Tensor:
        """Over all ranks."""
        values = values.to(self.device_config.device)
        dist.all_reduce(values)
        return values

    def _parts(self, tokens_BT: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Every rank must make as many passes, so one with no rows left takes a row that does not count."""
        for turn in torch.arange(len(tokens_BT)).split(self.micro_batch * self.shards.size):
            rows = turn.tensor_split(self.shards.size)[self.shards.rank]
            yield rows, tokens_BT[rows] if len(rows) else tokens_BT[:1]

    def _local(self) -> model.Params:
        named = self.module.named_parameters()
        return {name: p.to_local().detach() for name, p in named if isinstance(p, DTensor)}


def _without_values(spec: ModelSpec) -> nn.Module:
    """Its parameters take no memory. Buffers, such as rotary frequencies, are in no checkpoint, and stay."""

    def hollow(module: nn.Module, name: str, param: nn.Parameter) -> nn.Parameter:
        return param if param.is_meta else nn.Parameter(param.to("meta"), param.requires_grad)

    hook = nn.modules.module.register_module_parameter_registration_hook(hollow)  # type: ignore[arg-type]
    try:
        return model.build(spec)
    finally:
        hook.remove()


def _sharded(network: nn.Module, device_config: DeviceConfig) -> nn.Module:
    mesh = init_device_mesh(torch.device(device_config.device).type, (dist.get_world_size(),))
    # A layer is gathered in bf16. If autocast did the casting, its copy of every layer would stay on every
    # rank until the backward pass. The shards and their gradients are fp32 all the same.
    precision = MixedPrecisionPolicy(
        param_dtype=torch.bfloat16 if device_config.bf16 else None,
        reduce_dtype=torch.float32,
        cast_forward_inputs=False,
    )
    buffers = dict(network.named_buffers())
    for module in *model.blocks(network), network:
        # The root too, or it would keep a whole copy that a probe or a step does not reach.
        fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=precision)
    network.to_empty(device=device_config.device)
    for name, buffer in network.named_buffers():
        buffer.copy_(buffers[name])
    return network
