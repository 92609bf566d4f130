"""`gauntlet run presets`"""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from neurons.cli import options
from neurons.cli.options import option
from neurons.cli.terminal import Terminal, new_table
from neurons.common.errors import UserError
from neurons.owner import config


def command(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Print this one as a run.toml.")
    ] = None,
    link_mbps: Annotated[
        float | None,
        option(
            "--link-mbps N", "Also project bytes and the share of time computing, for miners on this link."
        ),
    ] = None,
    validator_link_mbps: options.ValidatorLink = None,
    as_json: options.Json = False,
) -> None:
    """List the presets, with what each asks of a machine."""
    links = config.link_speeds(link_mbps, validator_link_mbps)
    if name is not None:
        if links:
            raise UserError("--link-mbps is for the list of presets; leave out the links or the name")
        text = config.preset_text(name)
        print(json.dumps({"name": name.lower(), "toml": text}) if as_json else text.rstrip())
        return

    from neurons.owner.needs import AUDIT_COLUMNS, COLUMNS, Needs

    presets = [Needs.of(name) for name in config.PRESETS]
    table = new_table(*COLUMNS, numbers=COLUMNS[1:])
    audits = new_table("preset", *AUDIT_COLUMNS, numbers=AUDIT_COLUMNS)
    for needs in presets:
        table.add_row(*needs.row())
        audits.add_row(needs.name, *needs.audit_row())
    console = Terminal(as_json)
    console.print(table)
    console.print(
        "\nThese are estimates from the shapes, for one slice. Mbps are a miner's and a validator's link,"
        "\nand the columns for those two are their memory. See docs/run-a-subnet.md.\n"
    )
    console.show(audits)
    console.print(
        "\nAudits add this to a window on average, on a full subnet whose miners take the most slices."
        "\nThe deadline is in windows, and the last three are a validator's. These are for each preset's own"
        "\nlinks; `gauntlet run create --dry-run` has them for yours."
    )
    projected = _project(console, links) if links else {}
    console.json_result({"presets": [asdict(needs) for needs in presets]} | projected)


def _project(console: Terminal, links: dict[str, float]) -> dict[str, object]:
    from neurons.owner.projection import COLUMNS, Projection

    costs = {name: Projection.of_preset(name, links) for name in config.PRESETS}
    table = new_table("preset", *COLUMNS, numbers=COLUMNS)
    for name, cost in costs.items():
        table.add_row(name, *cost.row())
    console.print()
    console.show(table)
    console.print(
        '\nThis is a projection, for one window, without audits. "At best" is in the longest window.'
        "\nIf a preset cannot run on these links, give it a larger timing.window_blocks or a smaller k."
    )
    return {"projections": {name: asdict(cost) for name, cost in costs.items()}}
