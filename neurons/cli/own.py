"""`gauntlet run`, the owner's commands: their options. Each imports its work only when it runs."""

from pathlib import Path
from typing import Annotated, Any

import typer

from neurons.cli.options import BUCKET, CHAIN, RUN, WALLET, Json, option, sharing
from neurons.runtime.settings import Settings

app = typer.Typer(no_args_is_help=True, help="Publish or amend a run, as the subnet's owner.")

DryRun = Annotated[bool, typer.Option("--dry-run", help="Check and show it, and publish nothing.")]
STATE = {
    "state_dir": option(
        "--state-dir", "GAUNTLET_STATE_DIR", "DIR", "For copies of the run's manifest and amendments."
    )
}


def _number(text: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar="N", help=text)


@app.command("create")
@sharing(CHAIN | WALLET | BUCKET | STATE)
def _create(
    settings: Settings,
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="[default: run.toml, unless --preset is given]")
    ] = None,
    preset: Annotated[
        str | None, typer.Option(metavar="NAME", help="Start from tiny, 150m, 512m, 1.2b, 8b or 70b.")
    ] = None,
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The --out of `gauntlet data prepare`.")
    ] = None,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="The run's name.")] = None,
    link_mbps: Annotated[
        float | None, _number("The link that nodes are expected to have. It sizes the last three phases.")
    ] = None,
    dry_run: DryRun = False,
    as_json: Json = False,
    final_data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Other prepared data, for the run's final phase.")
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="End the subnet's run for good, even if it has not finished.")
    ] = False,
) -> None:
    """Check a run.toml, and publish it with its data. Nodes move to the new run by themselves.

    With the settings of the current run, it restores whatever that run's bucket has lost.

    With --dry-run it needs no wallet or bucket, and without a network it assumes a new subnet's limits.
    """
    from neurons.cli import create

    create.command(settings, file, preset, data, name, dry_run, as_json, link_mbps, final_data, replace)


@app.command("amend")
@sharing(CHAIN | WALLET | BUCKET | RUN | STATE)
def _amend(
    settings: Settings,
    window: Annotated[int | None, _number("The first window under it.  [default: the next but one]")] = None,
    policy: Annotated[
        str | None, typer.Option(metavar="P", help="hardened or paper, with its defaults.")
    ] = None,
    parameters: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A parameter of the policy.")
    ] = None,
    burn: Annotated[float | None, typer.Option(metavar="SHARE", help="Of the pay, from 0 to 1.")] = None,
    inner_steps: Annotated[int | None, _number("H, a miner's steps in a window.")] = None,
    k: Annotated[int | None, _number("Values sent of every 4,096.", "--k")] = None,
    train_blocks: Annotated[int | None, _number("The length of a phase, as are the next three.")] = None,
    upload_blocks: Annotated[int | None, _number("")] = None,
    propose_blocks: Annotated[int | None, _number("")] = None,
    vote_blocks: Annotated[int | None, _number("")] = None,
    margin_blocks: Annotated[int | None, _number("How long before the seal a miner stops training.")] = None,
    link_mbps: Annotated[float | None, _number("Size the last three phases anew, for this link.")] = None,
    voters: Annotated[
        list[str] | None,
        typer.Option(
            metavar="HOTKEY[=WEIGHT] ...",
            help="All who vote from then on; or `stake`, for the permit holders by their stake now.",
        ),
    ] = None,
    # An option takes one value, so the hotkeys after the first arrive as arguments.
    more_voters: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    back_to: Annotated[
        int | None, typer.Option(metavar="STEP", min=0, help="Go back to the checkpoint of this step.")
    ] = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Change the policy, burn, window lengths, H, k or the voters, or go back to a checkpoint.

    The standings carry over, and so does the model unless it goes back.
    """
    if more_voters and not voters:
        raise typer.BadParameter(f"{more_voters[0]!r:.60} follows no option that takes it")
    from neurons.cli import amend
    from neurons.common.config_files import assignments
    from neurons.owner.amend import Request

    terms = {"burn": burn, "inner_steps": inner_steps, "k": k}
    phases = {
        "train_blocks": train_blocks,
        "upload_blocks": upload_blocks,
        "propose_blocks": propose_blocks,
        "vote_blocks": vote_blocks,
        "margin_blocks": margin_blocks,
    }
    request = Request(
        window=window,
        policy=policy,
        parameters=assignments(parameters or []),
        terms={name: value for name, value in terms.items() if value is not None},
        phases={name: value for name, value in phases.items() if value is not None},
        link_mbps=link_mbps,
    )
    named = None if voters is None else [*voters, *(more_voters or ())]
    amend.command(settings, request, named, back_to, dry_run, as_json)


@app.command("presets")
def _presets(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Print this one as a run.toml.")
    ] = None,
    link_mbps: Annotated[
        float | None, _number("Also project each one's bytes and share of time computing, on this link.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List the presets, with what each asks of a machine."""
    from neurons.cli import presets

    presets.command(name, as_json, link_mbps)
