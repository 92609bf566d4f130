"""How a run ends: the decay of a stable rate, and the final phase on other data."""

from pathlib import Path

from tokenizers import Tokenizer

from neurons.common.errors import UserError
from neurons.corpus.prepared import TOKENIZER, Prepared
from neurons.owner.config import FinalTable, RunConfig


def check_decay(config: RunConfig) -> None:
    inner, start = config.inner, config.inner.decay_from(config.outer.steps)
    if start is not None and inner.warmup_steps > start * inner.steps:
        raise UserError(
            f"inner.warmup_steps is {inner.warmup_steps:,}, but the decay starts after "
            f"{start * inner.steps:,} inner steps; shorten the warm-up, lower inner.decay_share, "
            "or raise outer.steps"
        )


def final_step(config: RunConfig, final: FinalTable) -> int:
    steps = config.outer.steps
    step = final.from_step or config.inner.decay_from(steps)
    if not step:
        raise UserError(
            "data.final.from_step is missing, and the rate has no stable phase whose end could stand in; "
            'name a step, or set inner.schedule = "wsd" with an inner.decay_share between 0 and 1'
        )
    if step >= steps:
        raise UserError(
            f"data.final.from_step is {step:,}, but the run ends once {steps:,} steps are applied; "
            "name an earlier one, or raise outer.steps"
        )
    return step


def final_data(config: RunConfig, final: FinalTable, first: Prepared) -> Prepared:
    prepared, length = Prepared.open(Path(final.path)), first.index.sequence_length
    if _vocabulary(prepared) != _vocabulary(first):
        remedy = (
            f"prepare it again, with --tokenizer {Path(config.data.path) / TOKENIZER}"
            if config.data.path
            else "give data.path in place of the built-in text, and prepare both with one tokenizer"
        )
        raise UserError(
            f"the final data, {final.path}, was prepared with another tokenizer than the run's data; {remedy}"
        )
    if prepared.index.sequence_length != length:
        raise UserError(
            f"the final data, {final.path}, has sequences of {prepared.index.sequence_length:,} tokens, and "
            f"the run's data of {length:,}; prepare it again, with --sequence-length {length}"
        )
    return prepared


def _vocabulary(prepared: Prepared) -> dict[str, int]:
    """Not the file's digest, which changes with the release of the library that saved it."""
    vocabulary: dict[str, int] = Tokenizer.from_str(prepared.tokenizer.decode()).get_vocab()
    return vocabulary
