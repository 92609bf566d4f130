"""A run whose windows take milliseconds: a table of which token follows which, on made-up text."""

from collections.abc import Mapping
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig, PreTrainedModel

import sparseloco
from gauntlet.policies.hardened import Hardened
from neurons.corpus import shards
from neurons.owner.artifacts import RunArtifacts
from neurons.protocol.documents import Signer, sha256, sign
from neurons.protocol.manifest import (
    AgreementSpec,
    DataSpec,
    InnerSpec,
    Manifest,
    ModelSpec,
    OuterSpec,
    ShardSpec,
)
from neurons.protocol.windows import Timing
from neurons.sandbox.subnet import hotkeys

NAME = "gauntlet-toy"
VOCABULARY, LENGTH, SEQUENCES, UIDS = 64, 12, 256, 16
CHECKPOINT_STEPS = 3
ENDLESS = 10**6  # steps
TIMING = Timing(start_block=4, train_blocks=18, upload_blocks=4, propose_blocks=8, vote_blocks=6)


class Config(PretrainedConfig):
    model_type = NAME


class Bigrams(PreTrainedModel):
    config_class = Config

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.table = nn.Parameter(torch.zeros(VOCABULARY, VOCABULARY))
        self.bias = nn.Parameter(torch.zeros(VOCABULARY))

    def forward(self, input_ids: Tensor, use_cache: bool) -> SimpleNamespace:
        return SimpleNamespace(logits=nn.functional.embedding(input_ids, self.table) + self.bias)


AutoConfig.register(NAME, Config, exist_ok=True)
AutoModelForCausalLM.register(Config, Bigrams, exist_ok=True)


@cache
def _data() -> tuple[tuple[ShardSpec, ...], ShardSpec, dict[str, bytes]]:
    """Half of the tokens never come, so there is always a way downhill. The rest is there to be memorised."""
    tokens = np.random.default_rng(0).integers(VOCABULARY // 2, size=(SEQUENCES, LENGTH))
    return shards.split(tokens, held_out=4, seed=0)


def zeros() -> dict[str, Tensor]:
    """The first model."""
    return {"table": torch.zeros(VOCABULARY, VOCABULARY), "bias": torch.zeros(VOCABULARY)}


def draft(
    owner: Signer,
    gathered: int,
    scored: int,
    voters: Mapping[str, int] | None,
    steps: int = ENDLESS,
    audits: Mapping[str, Any] | None = None,
    **changes: object,
) -> RunArtifacts:
    """`voters` are weights by members' names, or None for the owner alone.

    `audits` are settings of the policy, and `changes` are to the manifest.
    """
    training, held_out, files = _data()
    params = zeros()
    manifest = Manifest(
        name="toy",
        owner=owner.ss58_address,
        model=ModelSpec(architecture=NAME, config={}),
        first_model=sparseloco.model_hash(params),
        data=DataSpec(
            tokenizer=sha256(b""),
            sequence_length=LENGTH,
            shards=training,
            held_out=held_out,
            uids=UIDS,
            chunk=2,
        ),
        # So slow that thousands of windows still leave something to learn.
        inner=InnerSpec(steps=1, batch=6, lr=2e-3, warmup_steps=0, betas=(0.0, 0.9), eps=1e-2),
        outer=OuterSpec(steps=steps, k=512, beta=0.5, gathered=gathered),
        timing=TIMING,
        agreement=AgreementSpec(checkpoint_steps=CHECKPOINT_STEPS, sync_values=2),
        policy=Hardened(scored=scored, sample=6, **audits or {}),
        burn=0.1,
    )
    manifest = manifest.model_copy(update=changes)
    agreement = manifest.agreement.model_copy(update={"voters": voters and hotkeys(0, voters)})
    return RunArtifacts(sign(manifest.model_copy(update={"agreement": agreement}), owner), b"", files, params)
