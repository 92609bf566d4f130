"""`gauntlet run create`"""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loguru import logger
from rich.console import Console
from rich.progress import track

from neurons.cli import terminal, voters_view
from neurons.common.errors import UserError
from neurons.owner import config
from neurons.runtime import checks, logs
from neurons.runtime.context import NAME_CHARACTERS, NodeContext
from neurons.runtime.settings import Settings

if TYPE_CHECKING:
    from neurons.owner.plan import Plan
    from neurons.protocol.run import Run

DEFAULT_FILE = Path("run.toml")


def command(
    settings: Settings,
    file: Path | None,
    preset: str | None,
    data: Path | None,
    name: str | None,
    dry_run: bool,
    as_json: bool,
    link_mbps: float | None = None,
    final_data: Path | None = None,
    replace: bool = False,
) -> None:
    if file is None and preset is None and not (file := DEFAULT_FILE).exists():
        raise UserError("there is no run.toml here; name a file, or start with --preset tiny")
    overrides: dict[str, Any] = {} if data is None else {"data": {"path": str(data)}}
    if final_data is not None:
        overrides.setdefault("data", {})["final"] = {"path": str(final_data)}
    if link_mbps is not None:
        overrides["timing"] = {"link_mbps": config.link_speed(link_mbps)}
    wanted = config.load(file, preset, overrides | ({} if name is None else {"name": name}))
    console = terminal.console(as_json)
    logger.remove()
    with NodeContext(settings) as context:
        online = not dry_run or bool(settings.network or settings.chain_endpoint)
        if not dry_run:
            checks.require_owner(context)
        with console.status("Checking the run"):
            from neurons.owner import plan, sizing

            room = (
                sizing.ChainLimits.on(context.chain, context.chain.commitment_budget_bytes())
                if online
                else sizing.ChainLimits()
            )
            planned = plan.plan(wanted, room, context.finder if online else None)
        summary = _describe(console, planned, room.block_time_s) | _project(console, planned)
        if dry_run:
            summary |= _rehearse(console, context, online, planned, replace)
        else:
            summary |= _publish(console, context, planned, replace)
    if as_json:
        print(json.dumps({"run": None, "published": False} | summary))


def _describe(console: Console, plan: "Plan", block_time_s: float) -> dict[str, object]:
    from neurons.protocol import summary
    from neurons.training.memory_estimate import size

    wanted, phases, footprint = plan.config, plan.phases, plan.footprint
    tokens, window_s = plan.data.sequences * plan.data.sequence_length, phases.window_blocks * block_time_s
    final_tokens = plan.data.final.sequences * plan.data.sequence_length if plan.data.final else 0
    training, then = (wanted.inner, wanted.outer.steps, plan.data), f" and {final_tokens:,} final ones"
    lines = [
        f"Run     {wanted.name}, policy {wanted.policy.name} v{wanted.policy.version}, "
        f"burn {wanted.burn:.0%}",
        f"Model   {plan.model.architecture} of {footprint.parameters:,} parameters, from {plan.start}",
        f"Data    {tokens:,} tokens{then * bool(final_tokens)}, "
        f"for {plan.data.uids} uids with max_slices={plan.data.max_slices}",
        f"Inner   {summary.training(*training)}",
        f"Update  H={wanted.inner.steps}, k={wanted.outer.k}: up to {size(footprint.payload_bytes)}",
        f"Window  {terminal.phases(phases)}, {terminal.duration(window_s)}",
        f"Length  {wanted.outer.steps:,} steps, at least {terminal.duration(wanted.outer.steps * window_s)}",
    ]
    console.print("\n".join(map(terminal.sanitize, lines)), soft_wrap=True)
    return {
        "name": wanted.name,
        "parameters": footprint.parameters,
        "tokens": tokens,
        "final_tokens": final_tokens,
        "training": summary.options(*training),
        "payload_bytes": footprint.payload_bytes,
        "phases": phases.model_dump(),
    }


def _project(console: Console, plan: "Plan") -> dict[str, object]:
    from neurons.owner.projection import Projection
    from neurons.training.memory_estimate import size

    phases, every = plan.phases, plan.config.agreement.checkpoint_steps
    cost = Projection.of(plan.config, plan.footprint, phases, plan.data.sequence_length, plan.data.uids)
    lines = [
        f"\nProjected for a link of {cost.link_mbps:,g} Mbps, from the shapes alone:",
        f"Computing  at most {cost.computing_share:.0%} of the time: a miner trains in "
        f"{phases.training_blocks} of {phases.window_blocks} blocks",
    ]
    for name, role in ("Miner", cost.miner), ("Validator", cost.validator):
        lines += [
            f"{name:11}{size(role.up_bytes)} up and {size(role.down_bytes)} down a window, at most",
            f"{'':11}{size(role.memory_bytes)} of device memory: {role.hardware()}, "
            f"and {size(role.host_bytes)} on the host for each",
        ]
    lines.append(
        f"{'':11}a checkpoint of {size(cost.checkpoint_bytes)} up every {every} steps, "
        f"which takes {terminal.duration(cost.checkpoint_s)}"
    )
    console.print("\n".join(lines), soft_wrap=True)
    return {"projection": asdict(cost)}


def _tell_voters(
    console: Console, context: NodeContext, online: bool, plan: "Plan", run: "Run | None"
) -> dict[str, object]:
    """`run` is the published one, if there is one, since its voters may have been amended."""
    owner = context.graph.owner_hotkey if online else _known_hotkey(context)
    if run:
        voters: dict[str, int] | None = run.manifests.voters(run.manifests.at(context.chain.head()).number)
    else:
        voters = plan.agreement.voters or ({owner: 1} if owner else None)
    others = voters_view.non_voters(voters, context.chain) if online and voters else []
    _say(
        console,
        "\n".join(["", *voters_view.describe(voters, owner), *voters_view.describe_non_voters(others)]),
    )
    return {"voters": list(voters) if voters else "owner", "non_voters": others}


def _known_hotkey(context: NodeContext) -> str | None:
    """A dry run asks for no password."""
    with suppress(UserError, OSError):
        if not context.wallet.hotkey_file.is_encrypted():
            return context.hotkey
    return None


def _rehearse(
    console: Console, context: NodeContext, online: bool, plan: "Plan", replace: bool
) -> dict[str, object]:
    """It needs no wallet or bucket."""
    from neurons.owner.backups import Backups
    from neurons.owner.intent import Intent

    intent = None
    if online:
        folder = context.settings.state_dir.expanduser() / context.graph.owner_hotkey[:NAME_CHARACTERS]
        intent = Intent(plan, Backups(context.finder, folder=folder), replace)
    voters = _tell_voters(console, context, online, plan, intent.same if intent else None)
    ends, refusal = (intent.ends, intent.refusal()) if intent else (None, None)
    if refusal:
        _say(console, f"\nWithout --dry-run it would be refused, since {refusal}.")
    elif intent and ends:
        what = intent.objection or f"this would follow run {ends.id}, which has finished"
        _say(console, f"\nWithout --dry-run, {what}.")
    console.print(f"\n{'All other checks' if refusal else 'All checks'} pass. Nothing was published.")
    return voters | {"replaces": ends.id if ends else None, "needs_replace": refusal is not None}


def _publish(console: Console, context: NodeContext, plan: "Plan", replace: bool) -> dict[str, object]:
    from neurons.owner.publish import Publisher

    def progress(digests: list[str]) -> Iterable[str]:
        return track(
            digests, "Uploading data", console=console, transient=True, disable=not console.is_terminal
        )

    publisher = Publisher(context.finder, context.bucket, context.key, progress, context.folder)
    published = publisher.publish(plan, replace)
    run, first = published.run, published.run.manifests.window(0)
    restored = [] if published.is_new else published.written
    voters = _tell_voters(console, context, True, plan, run)
    console.print()
    if published.replaced:
        _say(console, f"Run {published.replaced} has been replaced.")
    if published.is_new:
        # The manifest fixes the start, and a long or resumed upload can outlast it.
        if first.open <= (head := context.chain.head()):
            first = run.manifests.window(run.manifests.at(head).number + 1)
        _say(console, f"Published run {run.id}. Window {first.number} opens at block {first.open:,}.")
        if first.number:
            _say(console, "The earlier windows passed during the upload, and used up no steps.")
        _say(console, f"Next: {terminal.pasteable('validator')}, with the same settings")
    elif published.was_current:
        _say(console, f"Run {run.id} is current already. To start afresh, give another --name and --replace.")
    else:
        if restored:
            _say(console, f"Restored {', '.join(restored)}.")
        if published.committed:
            _say(console, "The owner's commitment now names this bucket.")
        _say(console, f"Run {run.id} is the current one.")
    return voters | {
        "run": run.id,
        "published": not published.was_current,
        "start_block": first.open,
        "start_window": first.number,
        "restored": restored,
        "replaces": published.replaced,
    }


def _say(console: Console, line: str) -> None:
    console.print("\n".join(map(terminal.sanitize, logs.redact(line).split("\n"))), soft_wrap=True)
