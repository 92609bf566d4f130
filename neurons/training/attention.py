"""Grouped-query attention that stays on a fused kernel in fp32.

On CUDA, the only fused kernel that takes fp32 needs as many heads of keys as of queries. `transformers` asks
torch to share the heads instead (`enable_gqa`), and torch then falls to its unfused kernel, which keeps every
layer's whole T×T matrix for the backward pass. Repeating the keys and values first takes far less memory.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward


class Ungrouped(NamedTuple):
    """Stands in for an attention module whose heads are repeated already."""

    is_causal: bool


def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
    groups = getattr(module, "num_key_value_groups", 1)
    if groups == 1 or value.dtype != torch.float32:  # in bf16, the flash kernel shares heads
        return sdpa_attention_forward(module, query, key, value, *args, **options)
    ungrouped: Any = Ungrouped(getattr(module, "is_causal", True))
    return sdpa_attention_forward(
        ungrouped, query, repeat_kv(key, groups), repeat_kv(value, groups), *args, **options
    )


def register() -> None:
    """Under the usual name, since models choose their masks by it, and an exported config must not change."""
    AttentionInterface.register("sdpa", attend)
