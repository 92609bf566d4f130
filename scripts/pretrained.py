"""Continue a pretrained model through a local subnet of honest and cheating miners.

Exits 1 unless the loss falls and the audits separate them. docs/results.md has the figures.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn

import sparseloco
from gauntlet.evidence import Errors, Outcome
from neurons.cli import folders, terminal
from neurons.cli.demo import MAX_CHARACTERS, parse_miners
from neurons.common.errors import Outage, UserError
from neurons.corpus.prepare import Options, prepare
from neurons.corpus.text import read_corpus
from neurons.owner import config, plan, sizing
from neurons.owner.artifacts import RunArtifacts
from neurons.protocol.documents import sign
from neurons.protocol.manifest import AgreementSpec, Manifest
from neurons.protocol.records import Record
from neurons.sandbox.arena import Arena
from neurons.sandbox.one_validator import TEMPO_BLOCKS
from neurons.sandbox.subnet import OWNER, VALIDATOR, hotkeys, throwaway_key
from neurons.training.devices import DeviceConfig
from neurons.training.factory import ModelFactory

NAME = "pretrained"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HONEST = "honest"
# Cheats that leave a shared network as they found it.
STRATEGIES = (HONEST, "wrong_data", "half", "fifth", "shaver", "short_sequences", "noise", "counter")
MINERS = "honest=2,half"  # Each takes about 3 GB with the default model.
MAX_TOKENS, HELD_OUT, MICRO_BATCH = 2_000_000, 64, 16

RUN_FILE = """\
name = "{name}"
seed = {seed}

[model]
pretrained = {model}

[data]
path = "data"
uids = {uids}

[inner]
steps = {steps}
batch = {batch}
lr = {lr}
warmup_steps = 0
final_lr_share = 1.0  # as in a few windows of a long run

[outer]
steps = {windows}
gathered = 4

[timing]
train_blocks = 15
"""
ROW = "{:18}{:14}{:9}{:>9}{:>9}{:>9}{:>9}{:>9}{:>9}{:>10}{:>8}"
ERRORS = "loss", "delta", "state", "payload", "tile"  # headings for an audit's `Errors`
HEADING = ROW.format("miner", "verdict", "audit", *ERRORS, "slope", "gathered", "pay")


class SharedNetwork(ModelFactory):
    """Miners take turns, and each turn begins by overwriting the working copy. So one serves them all."""

    network: nn.Module | None = None

    def build_model(self, manifest: Manifest, compute: DeviceConfig) -> nn.Module:
        if self.network is None:
            self.network = super().build_model(manifest, compute)
        return self.network


def create(out: Path, args: argparse.Namespace, miners: int) -> RunArtifacts:
    """What `gauntlet data prepare` and `gauntlet run create` make of a text and a run.toml."""
    model = str(Path(args.model).resolve()) if Path(args.model).is_dir() else args.model
    settings = vars(args) | {"name": NAME, "model": json.dumps(model, ensure_ascii=False), "uids": 2 + miners}
    (file := out / "run.toml").write_text(RUN_FILE.format_map(settings), "utf-8")
    wanted = config.load(file)

    if (source := args.data) is None:
        lines = (json.dumps({"text": text}) + "\n" for text in read_corpus(None, MAX_CHARACTERS).texts)
        (source := out / "library.jsonl").write_text("".join(lines), "utf-8")
    options = Options(
        tokenizer=model, sequence_length=args.sequence_length, held_out=HELD_OUT, max_tokens=MAX_TOKENS
    )
    prepare([source], out / "data", options)

    planned = plan.plan(wanted, sizing.ChainLimits(tempo_blocks=TEMPO_BLOCKS))
    planned = replace(planned, agreement=AgreementSpec(voters=hotkeys(args.seed, {VALIDATOR: 1})))
    owner = throwaway_key(args.seed, OWNER)
    params = planned.first_model()
    manifest = planned.manifest(owner.ss58_address, sparseloco.model_hash(params), start_block=1)
    return RunArtifacts(sign(manifest, owner), planned.tokenizer, planned.shards, params)


def rows(record: Record, names: Mapping[str, str]) -> Iterator[str]:
    """The audit and the pay in a record are those of an earlier window."""

    def shown(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    audits = {a.hotkey: a for a in record.evidence.audits.results} if record.evidence.audits else {}
    gathered = {part.hotkey for part in record.proposed.updates}
    for entry in record.evidence.entries:
        if entry.hotkey in names:
            audit = audits.get(entry.hotkey)
            errors = dict(audit.errors) if audit and audit.errors else {}
            yield ROW.format(
                names[entry.hotkey],
                entry.verdict.code,
                audit.outcome if audit else "-",
                *(shown(errors.get(kind), ".2g") for kind in Errors.model_fields),
                shown(entry.slope, ".4f"),
                "yes" if entry.hotkey in gathered else "no",
                shown(record.weights.get(entry.hotkey, 0.0), ".1%"),
            )


def misses(first_loss: float, last_loss: float, audits: Sequence[tuple[str, Sequence[Outcome]]]) -> list[str]:
    """`audits` has each miner's strategy and the outcomes of its audits."""
    found = [] if last_loss < first_loss else ["the held-out loss did not fall"]
    for strategy, outcomes in audits:
        passed = outcomes.count(Outcome.PASSED)
        if not outcomes:
            found.append(f"a miner that plays {strategy} was never audited")
        elif passed != (len(outcomes) if strategy == HONEST else 0):
            found.append(f"a miner that plays {strategy} passed {passed} of {len(outcomes)} audits")
    return found


def play(arena: Arena) -> list[str]:
    """Print every window and the totals, and return what was missed."""
    losses = []
    for record in arena.play():
        names = {
            entrant.hotkeys[0]: f"{uid} {entrant.strategy}" for uid, entrant in enumerate(arena.entrants, 2)
        }
        losses.append(record.loss)
        print(f"\nWindow {record.window}: held-out loss {record.loss:.4f}, {record.burned:.1%} burned")
        print(HEADING, *rows(record, names), sep="\n", flush=True)

    last_loss = arena.validator.evaluator.held_out_loss()
    print(f"\nHeld-out loss: {losses[0]:.4f} at first, {last_loss:.4f} at the end")
    print(f"Over the {arena.settled} windows whose pay is settled, with the mean honest miner as 1:")
    for name, result in zip(names.values(), arena.results(), strict=True):
        print(f"{name:18}compute {result['compute']:.2f}, pay {result['pay']:.2f}: {result['why']}")
    audits = [(entrant.strategy, [audit.outcome for audit in entrant.audits]) for entrant in arena.entrants]
    return misses(losses[0], last_loss, audits)


def run(args: argparse.Namespace) -> list[str]:
    strategies = parse_miners(args.miners, STRATEGIES)
    if HONEST not in strategies or set(strategies) == {HONEST}:
        raise UserError(f"--miners needs an honest miner and a cheat, as in {MINERS}")
    if args.sequence_length < 2:
        raise UserError("--sequence-length must be at least 2")
    if args.out is not None:
        folders.require_free(args.out)
    out = folders.claim(args.out, NAME)
    with folders.logging_to(out, NAME):
        artifacts = create(out, args, len(strategies))
        arena = Arena(
            out,
            artifacts,
            strategies,
            args.seed,
            micro_batch=MICRO_BATCH,
            factory=SharedNetwork(),
            state_dirs=out / "states",
        )
        arena.game = replace(arena.game, shares_network=True)
        del artifacts  # It holds a whole model.
        missed = play(arena)
    export = terminal.pasteable("export", out, "--out", out / "model", "--tokenizer-from", args.model)
    print(f"\nTo get the model: {export}")
    return missed


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a Hugging Face name or folder")
    parser.add_argument("--data", type=Path, help="text files; by default, Python's standard library")
    parser.add_argument("--out", type=Path, help=f"a new folder; by default, {folders.RUNS}/{NAME}-N")
    parser.add_argument("--miners", default=MINERS, help=f"of {', '.join(STRATEGIES)}")
    parser.add_argument("--windows", type=int, default=3, help="each but the last is audited")
    parser.add_argument("--steps", type=int, default=8, help="inner steps a window")
    parser.add_argument("--batch", type=int, default=4, help="sequences an inner step")
    parser.add_argument("--sequence-length", type=int, default=24)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--seed", type=int, default=0)
    try:
        missed = run(parser.parse_args(arguments))
    except (UserError, Outage) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    print(f"Missed: {'; '.join(missed)}." if missed else "The loss fell, and the audits separate the miners.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
