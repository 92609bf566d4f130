"""The `transformers` model that a manifest describes, and its forward and backward passes."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from gauntlet import draws
from neurons.common.errors import UserError
from neurons.protocol.manifest import ModelSpec
from neurons.training import attention
from neurons.training.devices import CPU, DeviceConfig
from neurons.training.distributed.rank_group import ALONE, RankGroup
from sparseloco.replicas import local

Params = dict[str, Tensor]

# Settings that can name code to fetch and run. A manifest describes a model, and must not do that.
CODE_SETTINGS = ("_", "auto_map", "attn_implementation", "experts_implementation", "quantization_config")


def describe(architecture: str = "llama", **settings: Any) -> ModelSpec:
    """A spec with the defaults written out, so that a later `transformers` builds the same model."""
    _refuse_code(settings)
    with _buildable(architecture):
        config = AutoConfig.for_model(architecture, **settings).to_diff_dict()
        pinned = {k: value for k, value in config.items() if k not in ("model_type", "transformers_version")}
        # Through JSON, since some keys are numbers.
        return ModelSpec(architecture=architecture, config=json.loads(json.dumps(pinned)))


def build(spec: ModelSpec, device: str = "cpu") -> nn.Module:
    """In fp32, with random parameters."""
    _refuse_code(spec.config)
    attention.register()
    with _buildable(spec.architecture):
        config = AutoConfig.for_model(spec.architecture, **spec.config)
        with torch.device(device):
            model: nn.Module = AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, trust_remote_code=False
            )
    return model


@contextmanager
def _buildable(architecture: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (ValueError, TypeError, ArithmeticError, LookupError, RuntimeError, StrictDataclassError) as error:
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"transformers cannot build the run's {architecture!r} model: {cause}") from error


def seeded(spec: ModelSpec, seed: int) -> Params:
    """A first model. The same seed gives the same one on one kind of machine."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(draws.number(str(seed), "first model"))
        return parameters(build(spec))


def _refuse_code(settings: Mapping[str, object]) -> None:
    for key, value in settings.items():
        if str(key).startswith(CODE_SETTINGS) and value:
            raise UserError(
                f"the run's model sets {key!a}, which could load code; a manifest may not do that"
            )
        if isinstance(value, dict):
            _refuse_code(value)


def parameters(model: nn.Module) -> Params:
    """Views of the model's parameters, or of this rank's shards of them. Tied ones appear once."""
    return {name: local(param) for name, param in model.named_parameters()}


def gradients(model: nn.Module) -> Params:
    """As `parameters`, for the gradients of those that have one."""
    return {name: local(param.grad) for name, param in model.named_parameters() if param.grad is not None}


def blocks(model: nn.Module) -> list[nn.Module]:
    """Its layers: the members of its outermost lists."""
    if isinstance(model, nn.ModuleList):
        return list(model)
    return [block for child in model.children() for block in blocks(child)]


def shapes(params: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(param.shape) for name, param in params.items()}


def overwrite(params: Mapping[str, Tensor], source: Mapping[str, Tensor]) -> None:
    for name, param in params.items():
        param.copy_(source[name])


def sequence_losses(model: nn.Module, tokens_BT: Tensor, device_config: DeviceConfig = CPU) -> Tensor:
    """The mean next-token loss, in nats, of each of B sequences of T tokens."""
    return token_losses(model, tokens_BT, device_config).mean(dim=1)


def token_losses(model: nn.Module, tokens_BT: Tensor, device_config: DeviceConfig = CPU) -> Tensor:
    tokens_BT = tokens_BT.to(next(model.parameters()).device)
    with device_config.autocast():
        logits_BTV = model(input_ids=tokens_BT[:, :-1], use_cache=False).logits
    losses = F.cross_entropy(logits_BTV.flatten(0, 1).float(), tokens_BT[:, 1:].flatten(), reduction="none")
    return losses.view(len(tokens_BT), -1)


def micro_batches(tokens_BT: Tensor, micro_batch: int, group: RankGroup) -> Iterator[tuple[Tensor, Tensor]]:
    """This rank's share of a batch, for one pass at a time: the numbers of its rows, and their tokens.

    Every rank must make as many passes, so one with no rows left gets tokens that do not count.
    """
    for all_rows in torch.arange(len(tokens_BT)).split(micro_batch * group.size):
        rows = all_rows.tensor_split(group.size)[group.rank]
        yield rows, tokens_BT[rows] if len(rows) else tokens_BT[:1]


def backward(
    model: nn.Module,
    tokens_BT: Tensor,
    micro_batch: int,
    device_config: DeviceConfig = CPU,
    group: RankGroup = ALONE,
) -> float:
    """Leave the gradient of the batch's mean loss in the model, and return that loss."""
    model.zero_grad()
    losses = []
    for rows, part in micro_batches(tokens_BT, micro_batch, group):
        loss = sequence_losses(model, part, device_config)[: len(rows)].sum() / len(tokens_BT)
        (loss * group.size).backward()  # FSDP takes the mean over the ranks.
        losses.append(loss.detach())
    return group.all_reduce(torch.stack(losses).double().sum()).item()
