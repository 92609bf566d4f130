"""The runs that are audited, and the machines of their miners and validators."""

from dataclasses import dataclass, field
from typing import Any

from neurons.protocol.manifest import InnerSpec, OuterSpec
from neurons.sandbox.tiny_run import TinyRun, preset_inner, preset_outer
from scripts.audit_margins.cheats import CHEATS


@dataclass(frozen=True)
class Machine:
    bf16: bool
    micro_batch: int
    threads: int = 1


FP32_VALIDATOR = Machine(bf16=False, micro_batch=8)
BF16_VALIDATOR = Machine(bf16=True, micro_batch=8)

# Each has the machine of a miner, and that of the validator which audits it.
PAIRS = {
    "bf16 by fp32": (Machine(bf16=True, micro_batch=8), FP32_VALIDATOR),
    "fp32 by bf16": (Machine(bf16=False, micro_batch=8), BF16_VALIDATOR),
    "bf16, split batch": (Machine(bf16=True, micro_batch=5), BF16_VALIDATOR),
    "2 threads, split": (Machine(bf16=False, micro_batch=5, threads=2), FP32_VALIDATOR),
}

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
EXPERTS = SIZES | {"num_hidden_layers": 2, "num_local_experts": 4, "num_key_value_heads": 2}
DROPOUT = {"n_embd": 32, "n_layer": 1, "n_head": 2, "resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1}


def _inner(**changes: Any) -> InnerSpec:
    return preset_inner(steps=8, batch=8, lr=3e-3, warmup_steps=8).model_copy(update=changes)


@dataclass(frozen=True, kw_only=True)
class Case:
    """A run with a miner for each pair. The defaults are a Llama of 43,000 parameters."""

    pretrained: str | None = None  # a Hugging Face name or folder, in place of the next three
    architecture: str = "llama"
    settings: dict[str, Any] = field(default_factory=SIZES.copy)
    vocabulary: int = 512
    sequence_length: int = 32
    inner: InnerSpec = field(default_factory=_inner)
    outer: OuterSpec = field(default_factory=lambda: preset_outer(steps=100))
    windows: int = 10
    first_audited: int = 0  # a window
    pairs: tuple[str, ...] = tuple(PAIRS)
    cheats: tuple[str, ...] = tuple(CHEATS)  # They take turns.
    cheats_per_window: int = 1
    restarts: bool = False  # whether miners begin each window with a new trainer, from their parts
    is_short: bool = False  # whether miners stop after 1 to H − 1 steps
    amendment: tuple[int, int] | None = None  # H and k, from halfway on


_DEMO = TinyRun(outer=preset_outer(steps=20), uids=1)

CASES = {
    "adamw": Case(inner=_inner(optimizer="adamw")),
    "muon": Case(),
    "dropout": Case(architecture="gpt2", settings=DROPOUT),
    "experts": Case(architecture="mixtral", settings=EXPERTS, inner=_inner(optimizer="adamw")),
    "experts_muon": Case(architecture="mixtral", settings=EXPERTS),
    "tied": Case(settings=SIZES | {"tie_word_embeddings": True}),
    "late": Case(windows=30, first_audited=20),
    "decay": Case(inner=_inner(final_lr_share=0.01), outer=preset_outer(steps=9)),
    "restart": Case(restarts=True),
    "short": Case(is_short=True, windows=21),
    "h30": Case(inner=_inner(steps=30), windows=5),
    "amended": Case(amendment=(4, 32)),
    "demo": Case(
        settings=_DEMO.sizes,
        vocabulary=_DEMO.vocabulary,
        sequence_length=_DEMO.sequence_length,
        inner=_DEMO.inner,
        outer=_DEMO.outer,
        windows=9,
        pairs=("bf16 by fp32",),
    ),
}


def pretrained(model: str) -> Case:
    """The second window of one miner, at a constant rate."""
    return Case(
        pretrained=model,
        sequence_length=128,
        inner=_inner(steps=4, batch=6, lr=1e-4, warmup_steps=0, final_lr_share=1.0, optimizer="adamw"),
        outer=OuterSpec(steps=100),
        windows=2,
        first_audited=1,
        pairs=("bf16, split batch",),
        cheats=("fewer_sequences",),
    )
