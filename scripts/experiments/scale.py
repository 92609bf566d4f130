"""What every trial of a set shares: the model, the tokens and the schedule."""

import math

from gauntlet.schema import Frozen
from scripts.experiments.trial import Trial

RECIPE_REPLICAS = 20, 4  # as the presets gather, and as the demo does


class Scale(Frozen):
    name: str
    sizes: dict[str, int]  # of a Llama
    sequence_length: int
    steps: int  # inner steps, whatever H is
    batch: int  # sequences a step, over all replicas
    warmup_steps: int
    lr: float  # where every search starts
    held_out: int  # sequences to tune on, and as many again to report
    micro_batch: int
    together: int  # replicas that share one batched pass, which makes a small model faster
    compiled: bool = False  # pays where small operations, not matrix products, take the time
    recipe_outer_steps: tuple[int, int] = 40, 160  # of the comparisons, and of the long run against DiLoCo
    weight_decay: float = 0.1
    max_grad_norm: float = 1.0

    @property
    def tokens(self) -> int:
        return self.steps * self.batch * self.sequence_length

    def of(self, trial: Trial) -> "Scale":
        """The scale at which a trial runs. In the recipe's, each of the most replicas has an even batch."""
        if trial.outer_steps is None:
            return self
        most = max(RECIPE_REPLICAS)
        steps = trial.outer_steps * trial.sync_every
        widths = ("hidden_size", "num_attention_heads", "intermediate_size")
        return self.model_copy(
            update={
                "sizes": self.sizes | {name: trial.wider * self.sizes[name] for name in widths},
                "steps": steps,
                "warmup_steps": steps * self.warmup_steps // self.steps,
                "batch": 2 * most * math.ceil(self.batch / (2 * most)),
                "together": trial.replicas // 2 if self.together > 1 else 1,
            }
        )

    def rate(self, step: int) -> float:
        """A share of the peak: linear warm-up, and then a cosine down to a tenth, as in the presets."""
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        return 0.55 + 0.45 * math.cos(math.pi * (step - self.warmup_steps) / (self.steps - self.warmup_steps))


def llama(vocabulary: int, width: int, layers: int, heads: int, ffn: int) -> dict[str, int]:
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "intermediate_size": ffn,
    }


# It keeps the paper's replicas and most of its outer steps, on which error feedback depends.
SMALL = Scale(
    name="small",
    sizes=llama(512, 64, 2, 2, 192),
    sequence_length=64,
    steps=1500,
    batch=16,
    warmup_steps=150,
    lr=4e-3,
    held_out=1024,
    micro_batch=128,
    together=8,
    compiled=True,
)
# From the hyperparameters in the SparseLoCo authors' repository.
PAPER = Scale(
    name="512m",
    sizes=llama(32000, 1536, 12, 12, 5440),
    sequence_length=2048,
    steps=2445,
    batch=2048,
    warmup_steps=500,
    lr=1e-3,
    held_out=1024,
    micro_batch=4,
    together=1,
)
SCALES = {scale.name: scale for scale in (SMALL, PAPER)}
