"""Builds a small run from some text: its tokenizer, shards, first model and manifest."""

import math
from dataclasses import dataclass, field
from typing import Any

from tokenizers import Tokenizer

import sparseloco
from gauntlet.policies import DEFAULT, LATEST, Policy
from neurons.common.errors import UserError
from neurons.corpus import shards, text
from neurons.owner.artifacts import RunArtifacts
from neurons.owner.config import load, suited
from neurons.protocol.documents import sha256, sign
from neurons.protocol.manifest import (
    AgreementSpec,
    DataSpec,
    FinalDataSpec,
    InnerSpec,
    Manifest,
    OuterSpec,
    ShardSpec,
    least_sequences,
)
from neurons.protocol.windows import Timing
from neurons.sandbox.subnet import OWNER, VALIDATOR, hotkeys, throwaway_key
from neurons.training import model


def preset_inner(**changes: Any) -> InnerSpec:
    """The `tiny` preset's, which has the same optimizer as every preset."""
    return InnerSpec(**dict(load(None, "tiny").inner) | changes)


def preset_outer(**changes: Any) -> OuterSpec:
    return OuterSpec(**dict(load(None, "tiny").outer) | changes)


@dataclass(frozen=True, kw_only=True)
class TinyRun:
    """The defaults are the demo's: a Llama of 0.6M parameters."""

    outer: OuterSpec
    uids: int
    policy: Policy = LATEST[DEFAULT]
    burn: float = 0.0
    max_slices: int = 1
    vocabulary: int = 1024
    sequence_length: int = 64
    held_out: int = 128
    architecture: str = "llama"
    sizes: dict[str, int] = field(
        default_factory=lambda: {
            "hidden_size": 128,
            "intermediate_size": 256,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
        }
    )
    inner: InnerSpec = field(default_factory=preset_inner)
    timing: Timing = field(
        default_factory=lambda: Timing(
            start_block=1, train_blocks=15, upload_blocks=5, propose_blocks=5, vote_blocks=5
        )
    )
    agreement: AgreementSpec = field(default_factory=AgreementSpec)
    voters: dict[str, int] = field(default_factory=lambda: {VALIDATOR: 1})  # weights, by members' names
    final: tuple[int, text.Corpus] | None = None  # a step, and the text from there on

    def build(self, corpus: text.Corpus, seed: int) -> RunArtifacts:
        """The seed also gives the owner's key. Raises UserError if the corpus is too small."""
        owner = throwaway_key(seed, OWNER)
        tokenizer = text.train_tokenizer(corpus.texts, self.vocabulary)
        training, held_out, files = self._shards(corpus, tokenizer, seed)
        final = None
        if self.final:
            step, final_corpus = self.final
            final_shards, final_held_out, final_files = self._shards(final_corpus, tokenizer, seed)
            final = FinalDataSpec(from_step=step, shards=final_shards, held_out=final_held_out)
            files |= final_files

        end = tokenizer.token_to_id(text.END_OF_TEXT)
        spec = model.describe(
            self.architecture,
            vocab_size=self.vocabulary,
            max_position_embeddings=self.sequence_length,
            bos_token_id=end,
            eos_token_id=end,
            **self.sizes,
        )
        params = model.seeded(spec, seed)

        tokenizer_json = tokenizer.to_str().encode()
        manifest = Manifest(
            name="local",
            owner=owner.ss58_address,
            model=spec,
            first_model=sparseloco.model_hash(params),
            data=DataSpec(
                tokenizer=sha256(tokenizer_json),
                sequence_length=self.sequence_length,
                shards=training,
                held_out=held_out,
                uids=self.uids,
                max_slices=self.max_slices,
                final=final,
                chunk=self.inner.chunk,
            ),
            inner=self.inner,
            outer=self.outer,
            timing=self.timing,
            agreement=self.agreement.model_copy(update={"voters": hotkeys(seed, self.voters)}),
            # The tokenizer is trained on this text, so the policy's own range for norms is enough.
            policy=suited(
                self.policy, self.inner, self.outer, {*self.policy.model_fields_set, "norm_range", "seats"}
            ),
            burn=self.burn,
        )
        return RunArtifacts(sign(manifest, owner), tokenizer_json, files, params)

    def _shards(
        self, corpus: text.Corpus, tokenizer: Tokenizer, seed: int
    ) -> tuple[tuple[ShardSpec, ...], ShardSpec, dict[str, bytes]]:
        rows = text.sequences(corpus.texts, tokenizer, self.sequence_length)
        needed = self.held_out + least_sequences(self.uids * self.max_slices, self.inner, self.policy.sample)
        if len(rows) < needed:
            tokens = needed * self.sequence_length
            per_token = max(4, math.ceil(sum(map(len, corpus.texts)) / rows.size) if rows.size else 0)
            raise UserError(
                f"{corpus.name} is too small: it has {rows.size:,} tokens, and these miners need "
                f"{tokens:,}, or up to about {per_token * tokens:,} characters; "
                "give more text, or fewer miners"
            )
        return shards.split(rows, self.held_out, seed)
