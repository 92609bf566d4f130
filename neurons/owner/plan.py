"""Works out all that a manifest says from run.toml, and checks it before anything is published."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import CONFIG_MAPPING, AutoConfig

from neurons.common.config_files import unknown
from neurons.common.errors import UserError
from neurons.corpus import shards, text
from neurons.corpus.prepared import TOKENIZER, Index, Prepared
from neurons.owner import existing_model, sizing, voters
from neurons.owner.audits import AuditSizing
from neurons.owner.config import FinalTable, RunConfig
from neurons.owner.existing_model import ExistingModel
from neurons.protocol.discovery import RunFinder
from neurons.protocol.documents import sha256
from neurons.protocol.manifest import AgreementSpec, DataSpec, FinalDataSpec, Manifest, ModelSpec
from neurons.protocol.windows import Phases, Timing
from neurons.training import model
from neurons.training.memory_estimate import MemoryEstimate
from neurons.training.model import Params

BUILTIN_CHARACTERS = 12_000_000
BUILTIN_HELD_OUT = 128
BUILTIN_VOCABULARY = 1024
MAX_DATA_SPEC_BYTES = Manifest.MAX_BYTES - 2**16  # This leaves room for the rest of the manifest.


@dataclass(frozen=True, kw_only=True)
class Plan:
    config: RunConfig
    start: str  # in words, where the first model comes from
    model: ModelSpec
    first_model: Callable[[], Params]
    data: DataSpec
    tokenizer: bytes
    shards: Mapping[str, bytes]
    estimate: MemoryEstimate
    phases: Phases
    agreement: AgreementSpec

    def manifest(self, owner: str, first_model: str, start_block: int) -> Manifest:
        return Manifest(
            name=self.config.name,
            owner=owner,
            model=self.model,
            first_model=first_model,
            data=self.data,
            inner=self.config.inner,
            outer=self.config.outer,
            timing=Timing(start_block=start_block, **dict(self.phases)),
            agreement=self.agreement,
            policy=self.config.policy,
            burn=self.config.burn,
        )


def plan(
    config: RunConfig,
    limits: sizing.ChainLimits,
    finder: RunFinder | None = None,
    corpus: text.Corpus | None = None,
) -> Plan:
    """Raises UserError for whatever could not make a working run. `corpus` replaces the built-in text."""
    agreement = _agreement(config, finder)
    _check_decay(config)
    source = existing_model.find(config.model, finder)
    prepared = _data(config, source, corpus)
    index = prepared.index
    files = prepared.shards
    final = None
    if table := config.data.final:
        step = _final_step(config, table)
        last = _final_data(config, table, prepared)
        final = FinalDataSpec(from_step=step, shards=last.index.shards, held_out=last.index.held_out)
        files = ChainMap(files, last.shards)  # type: ignore[arg-type]  # It is only read, a shard at a time.
    data = DataSpec(
        tokenizer=index.tokenizer,
        sequence_length=index.sequence_length,
        shards=index.shards,
        held_out=index.held_out,
        uids=config.data.uids or limits.max_uids,
        max_slices=config.data.max_slices,
        final=final,
        chunk=config.inner.chunk,
    )
    spec = source.spec if source else _new_model(config, index)
    _require_fit(spec, index)
    estimate = MemoryEstimate.of(spec, config.outer.k, config.outer.gathered, config.inner.optimizer)
    phases = sizing.phases(config.timing, estimate, limits)
    sizing.check_data(data, config.inner, config.policy.sample, limits)
    if len(data.model_dump_json()) > MAX_DATA_SPEC_BYTES:
        count = len(data.shards) + (len(final.shards) if final else 0)
        raise UserError(
            f"{count:,} shards are too many for a manifest; prepare the data with a larger --shard-sequences"
        )
    audits = AuditSizing.of(config, estimate, phases, data.sequence_length, data.uids, limits.block_time_s)
    policy = audits.suited(config.policy, config.timing, given=config.policy.model_fields_set)
    return Plan(
        config=config.model_copy(update={"policy": policy}),
        start=source.name if source else f"seed {config.seed}",
        model=spec,
        first_model=source.load if source else partial(model.seeded, spec, config.seed),
        data=data,
        tokenizer=prepared.tokenizer,
        shards=files,
        estimate=estimate,
        phases=phases,
        agreement=agreement,
    )


def _agreement(config: RunConfig, finder: RunFinder | None) -> AgreementSpec:
    table = config.agreement
    named = None
    if table.validators is not None:
        graph = finder.chain.metagraph(finder.chain.finalized()) if finder else None
        named = voters.choose(table.validators, "agreement.validators", graph)
    return AgreementSpec(voters=named, checkpoint_steps=table.checkpoint_steps, sync_values=table.sync_values)


def _check_decay(config: RunConfig) -> None:
    inner = config.inner
    start = inner.decay_from(config.outer.steps)
    if start is not None and inner.warmup_steps > start * inner.steps:
        raise UserError(
            f"inner.warmup_steps is {inner.warmup_steps:,}, but the decay starts after "
            f"{start * inner.steps:,} inner steps; shorten the warm-up, lower inner.decay_share, "
            "or raise outer.steps"
        )


def _data(config: RunConfig, source: ExistingModel | None, corpus: text.Corpus | None) -> Prepared:
    if config.data.path is None:
        if not config.data.builtin:
            raise UserError("the run has no data: run `gauntlet data prepare`, and give its --out as --data")
        return _builtin(config, source, corpus or text.read_corpus(None, BUILTIN_CHARACTERS))
    prepared = Prepared.open(Path(config.data.path))
    length = prepared.index.sequence_length
    if "sequence_length" in config.data.model_fields_set and config.data.sequence_length != length:
        raise UserError(
            f"data.sequence_length is {config.data.sequence_length}, but {config.data.path} was "
            f"prepared with {length}; leave the key out, or prepare the data again"
        )
    if source and _vocabulary(prepared) != source.tokenizer.get_vocab():
        raise UserError(
            f"{config.data.path} was prepared with another tokenizer than that of {source.name}; "
            "prepare it again, with that one as --tokenizer"
        )
    return prepared


def _final_step(config: RunConfig, final: FinalTable) -> int:
    steps = config.outer.steps
    step = final.from_step or config.inner.decay_from(steps)
    if not step:
        raise UserError(
            "data.final.from_step is missing, and the learning rate has no stable phase to end at; "
            'name a step, or set inner.schedule = "wsd" with an inner.decay_share between 0 and 1'
        )
    if step >= steps:
        raise UserError(
            f"data.final.from_step is {step:,}, but the run ends once {steps:,} steps are applied; "
            "name an earlier one, or raise outer.steps"
        )
    return step


def _final_data(config: RunConfig, final: FinalTable, first: Prepared) -> Prepared:
    prepared = Prepared.open(Path(final.path))
    length = first.index.sequence_length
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
    """Tokenizers are compared by this, since a file's digest changes with the library that saved it."""
    vocabulary: dict[str, int] = Tokenizer.from_str(prepared.tokenizer.decode()).get_vocab()
    return vocabulary


def _builtin(config: RunConfig, source: ExistingModel | None, corpus: text.Corpus) -> Prepared:
    length = config.data.sequence_length
    wanted = (config.model.config or {}).get("vocab_size")
    vocabulary = min(wanted, 2**16) if isinstance(wanted, int) and wanted > 0 else BUILTIN_VOCABULARY
    tokenizer = source.tokenizer if source else text.train_tokenizer(corpus.texts, vocabulary)
    rows = text.sequences(corpus.texts, tokenizer, length)
    if len(rows) <= BUILTIN_HELD_OUT:
        raise UserError(f"{corpus.name} is too small: it makes only {len(rows)} sequences of {length} tokens")
    training, held_out, files = shards.split(rows, BUILTIN_HELD_OUT, config.seed)
    saved = tokenizer.to_str().encode()
    index = Index(
        tokenizer=sha256(saved),
        vocabulary=max(tokenizer.get_vocab().values()) + 1,
        end_of_text=tokenizer.token_to_id(text.END_OF_TEXT) or 0,
        sequence_length=length,
        shards=training,
        held_out=held_out,
    )
    return Prepared(index, saved, files)


def _new_model(config: RunConfig, index: Index) -> ModelSpec:
    """The data gives the vocabulary, unless the file asks for a larger one."""
    architecture = config.model.architecture
    sizes = dict(config.model.config or {})
    if architecture not in CONFIG_MAPPING:
        raise UserError(f"model.architecture is {architecture!r}, which transformers does not know")
    defaults = AutoConfig.for_model(architecture)
    known = sorted({*defaults.to_dict(), *defaults.attribute_map, "rope_theta"})
    if unread := sizes.keys() - known:  # Transformers would keep such a key, and never read it.
        raise unknown(f"a {architecture} model", f"model.config.{min(unread)}", known)
    wanted = sizes.get("vocab_size", 0)
    settings: dict[str, Any] = {"bos_token_id": index.end_of_text, "eos_token_id": index.end_of_text}
    if defaults.attribute_map.get("max_position_embeddings") not in sizes:
        settings["max_position_embeddings"] = index.sequence_length
    vocabulary = max(wanted, index.vocabulary) if isinstance(wanted, int) else wanted
    return model.describe(architecture, **settings | sizes | {"vocab_size": vocabulary})


def _require_fit(spec: ModelSpec, index: Index) -> None:
    network: Any = model.build(spec, "meta")
    config = network.config.get_text_config()
    if config.vocab_size < index.vocabulary:
        raise UserError(f"the data has {index.vocabulary:,} tokens in its vocabulary, and the model fewer")
    positions = getattr(config, "max_position_embeddings", None)
    if positions and positions < index.sequence_length - 1:
        raise UserError(
            f"the data's sequences have {index.sequence_length} tokens, and the model takes {positions}; "
            "prepare the data with a shorter --sequence-length"
        )
    heads = getattr(config, "num_attention_heads", 1)
    groups = getattr(config, "num_key_value_heads", None)
    if groups and heads % groups:  # Such a model builds, and then fails at the first step.
        raise UserError(f"num_attention_heads is {heads}, which num_key_value_heads ({groups}) must divide")
