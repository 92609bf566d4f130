"""`gauntlet run amend`"""

import json

from neurons.cli import terminal
from neurons.errors import Outage, UserError
from neurons.owner import sizing
from neurons.owner.amend import Request, amended
from neurons.protocol.amendments import Amendment, differences
from neurons.service import checks
from neurons.service.settings import Settings
from neurons.service.station import Station


def command(settings: Settings, request: Request, dry_run: bool, as_json: bool) -> None:
    console = terminal.console(as_json)
    with Station(settings) as station:
        checks.require_owner(station)
        run, chain = station.run, station.chain
        if not station.bucket.sizes(run.keys.manifest):
            raise UserError(f"run {run.keys.run} is not in this bucket; give the one that `run create` used")
        # A cache before the bucket's public address must not make us write over the last amendment.
        held = station.bucket.sizes(run.keys.amendments).get(run.keys.amendments, 0)
        if held > (len(run.amendments.data) if run.amendments else 0):
            raise Outage(
                "the bucket's address still serves an older list of amendments; try again in a minute"
            )
        room = sizing.Room.on(chain, chain.commitment_budget_bytes())
        result = amended(run, request, station.key, chain.head(), room)
        assert result.amendments
        if not dry_run:
            station.bucket.write(run.keys.amendments, result.amendments.data)
    change = result.terms.changes[-1]
    for line in differences(Amendment.restating(run.at(change.window).manifest, change.window), change):
        console.print(line, soft_wrap=True)
    for withdrawn in (other for other in run.terms.effective if other.window > change.window):
        console.print(f"This withdraws the amendment that was due in window {withdrawn.window}.")
    block, done = (
        result.terms.window(change.window).open,
        "would hold" if dry_run else "is published, and holds",
    )
    console.print(
        f"\nAmendment {result.revision} {done} from window {change.window}, at block {block:,}.",
        soft_wrap=True,
    )
    if as_json:
        summary = {"run": run.id, "revision": result.revision, "block": block, "published": not dry_run}
        print(json.dumps(summary | change.model_dump(mode="json")))
