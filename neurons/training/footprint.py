"""What a run asks of a machine, worked out from its shapes alone. These are estimates, not measurements."""

from dataclasses import dataclass
from typing import Any

import sparseloco
from neurons.protocol.manifest import ModelSpec
from neurons.training import model
from neurons.training.muon import hidden_matrices

FP32 = 4
RUNTIME_BYTES = 2**30  # Python, torch and our caches
MICRO_BATCH_TOKENS = 4096
# Kept for the backward pass, for each token and layer, as multiples of the width and the MLP's width.
ACTIVATIONS = 12, 4
MUON_COPIES = 5  # of a matrix, while it is orthogonalized


def default_micro_batch(sequence_length: int) -> int:
    return min(max(MICRO_BATCH_TOKENS // sequence_length, 1), 16)


def size(count: float) -> str:
    unit, scale = next((u for u in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)) if count >= u[1]), ("kB", 1e3))
    return f"{count / scale:,.1f} {unit}"


@dataclass(frozen=True, kw_only=True)
class Footprint:
    parameters: int
    payload_bytes: int  # at most
    token_bytes: int  # of activations in fp32
    gathered: int
    unsharded_bytes: int = 0  # of the parameters outside the layers, and of two layers
    spared_token_bytes: int = 0  # of `token_bytes`, by activation checkpointing
    muon_bytes: int = 0  # of the parameters that have one moment, and not two
    muon_scratch_bytes: int = 0

    @classmethod
    def of(cls, spec: ModelSpec, k: int, gathered: int, optimizer: str = "adamw") -> "Footprint":
        network: Any = model.build(spec, "meta")
        layout, config = sparseloco.Layout.of(model.parameters(network)), network.config.get_text_config()
        width = getattr(config, "hidden_size", 0)
        layer = ACTIVATIONS[0] * width + ACTIVATIONS[1] * (
            getattr(config, "intermediate_size", 0) or 4 * width
        )
        depth = getattr(config, "num_hidden_layers", 1)
        layers = [sum(param.numel() for param in block.parameters()) for block in model.blocks(network)]
        hidden = [param.numel() for param in hidden_matrices(network).values()] if optimizer == "muon" else []
        return cls(
            parameters=int(layout.sizes.sum()),
            payload_bytes=sparseloco.max_payload_bytes(layout, k),
            # The logits, their softmax and its gradient.
            token_bytes=FP32 * (depth * layer + 3 * config.vocab_size),
            gathered=gathered,
            unsharded_bytes=FP32 * (int(layout.sizes.sum()) - sum(layers) + sum(sorted(layers)[-2:])),
            # Of all layers but the one in use, only the input is kept.
            spared_token_bytes=FP32 * (depth - 1) * (layer - width),
            muon_bytes=FP32 * sum(hidden),
            muon_scratch_bytes=FP32 * MUON_COPIES * max(hidden, default=0),
        )

    @property
    def model_bytes(self) -> int:
        return FP32 * self.parameters

    @property
    def state_bytes(self) -> int:
        """A miner's moments and error feedback."""
        return 3 * self.model_bytes - self.muon_bytes

    def device_bytes(
        self,
        trains: bool,
        micro_batch_tokens: int,
        bf16: bool = False,
        ranks: int = 1,
        error_on_host: bool = False,
        checkpointed: bool = False,
    ) -> int:
        """On one device: parameters and gradients; for a miner also its moments and the error feedback."""
        kept = self.state_bytes - error_on_host * self.model_bytes if trains else 0
        state = (2 * self.model_bytes + kept) // ranks
        # Sharded, only the layers in use are whole, with their gradients.
        whole = self.model_bytes if ranks == 1 else self.unsharded_bytes
        state += 2 * whole * (ranks > 1)
        activations = (self.token_bytes - checkpointed * self.spared_token_bytes) * micro_batch_tokens
        passing = (whole + activations) // 2 if bf16 else activations
        return state + max(passing, trains * self.muon_scratch_bytes)  # Muon steps between the passes

    def host_bytes(self, trains: bool, scored: int, gpu: bool, ranks: int = 1) -> int:
        """For one rank, besides its device's share: payloads, a miner's master copy, and a spare copy while a
        checkpoint loads.

        A miner on a GPU also brings its state to the host to save them.
        """
        copies = self.model_bytes + trains * (self.state_bytes if gpu else self.model_bytes)
        payloads = self.gathered + (1 if trains else scored)
        return RUNTIME_BYTES + copies // ranks + 2 * payloads * self.payload_bytes

    def disk_bytes(self, trains: bool) -> int:
        """A miner's saved state, old and new at once. A validator keeps only its records."""
        return RUNTIME_BYTES // 4 + (2 * (self.state_bytes + self.payload_bytes) if trains else 0)
