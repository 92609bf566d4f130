"""`gauntlet run presets`"""

import json
from dataclasses import asdict

from neurons.cli import terminal
from neurons.owner import config


def command(name: str | None, as_json: bool) -> None:
    if name is not None:
        text = config.preset_text(name)
        print(json.dumps({"name": name.lower(), "toml": text}) if as_json else text.rstrip())
        return

    from neurons.owner.needs import COLUMNS, Needs

    presets = [Needs.of(name) for name in config.PRESETS]
    table = terminal.table(*COLUMNS, numbers=COLUMNS[1:])
    for needs in presets:
        table.add_row(*needs.row())
    console = terminal.console(as_json)
    console.print(table)
    console.print("\nThese are estimates from the shapes, for one slice. docs/owning.md has the method.")
    if as_json:
        print(json.dumps({"presets": [asdict(needs) for needs in presets]}))
