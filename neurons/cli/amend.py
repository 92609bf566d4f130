"""`gauntlet run amend`"""

import json
from dataclasses import replace

from neurons.cli import terminal, voters_view
from neurons.common.errors import Outage, UserError
from neurons.consensus.history import HistoryReader
from neurons.consensus.tally import Ballot
from neurons.owner import sizing, voters
from neurons.owner.amend import Request, amended, checkpoint_at, handover
from neurons.owner.backups import Backups
from neurons.protocol.amendments import Amendment, Amendments, differences
from neurons.protocol.run import Run
from neurons.runtime import checks
from neurons.runtime.context import NodeContext
from neurons.runtime.settings import Settings


def command(
    settings: Settings,
    request: Request,
    named_voters: list[str] | None,
    back_to: int | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """The voters and the checkpoint are added to the request here, since they need the chain."""
    console = terminal.console(as_json)
    with NodeContext(settings) as context:
        checks.require_owner(context)
        run, chain = context.run, context.chain
        checks.require_this_protocol(run)
        if not context.bucket.sizes(run.paths.manifest):
            raise UserError(f"run {run.paths.run} is not in this bucket; give the one that `run create` used")
        backups = Backups(context.finder, context.bucket, context.folder)
        held = _whole_list(run, backups)
        notes = []
        if named_voters is not None:
            chosen = voters.choose(named_voters, "--voters", context.graph)
            request = replace(request, voters=chosen)
            notes += voters_view.describe(chosen, context.hotkey)
            notes += voters_view.describe_non_voters(voters_view.non_voters(chosen, chain))
        if back_to is not None:
            history = _history(context)
            request = replace(request, back_to=checkpoint_at(history, back_to))
            notes.append(
                f"The run is at step {history.latest_model().applied:,}. Every step after {back_to:,} is "
                "undone, also those that win before the amendment holds."
            )
        elif request.voters and (head := handover(_history(context), chain, request.voters)):
            request = replace(request, back_to=head)
            notes.append(
                f"The old voters have stopped at step {head.applied}. The amendment names that model, "
                "so that they can sign no other."
            )
        room = sizing.ChainLimits.on(chain, chain.commitment_budget_bytes())
        result = amended(run, request, context.key, chain.head(), room)
        assert result.amendments
        if not dry_run:
            backups.keep(run.paths.manifest, run.signed.data)
            backups.keep(run.paths.amendments, held)  # so that a bad --state-dir stops us before the write
            context.bucket.write(run.paths.amendments, result.amendments.data)
            backups.keep(run.paths.amendments, result.amendments.data)
    change = result.manifests.changes[-1]
    for line in differences(Amendment.restating(run.at(change.window).manifest, change.window), change):
        console.print(line, soft_wrap=True)
    for withdrawn in (other for other in run.manifests.effective if other.window > change.window):
        console.print(f"This withdraws the amendment that was due in window {withdrawn.window}.")
    if notes:
        console.print("\n".join(["", *notes]), soft_wrap=True, markup=False)
    block, done = (
        result.manifests.window(change.window).open,
        "would hold" if dry_run else "is published, and holds",
    )
    console.print(
        f"\nAmendment {result.revision} {done} from window {change.window}, at block {block:,}.",
        soft_wrap=True,
    )
    if as_json:
        summary = {"run": run.id, "revision": result.revision, "block": block, "published": not dry_run}
        print(json.dumps(summary | change.model_dump(mode="json")))


def _history(context: NodeContext) -> HistoryReader:
    """In the buckets in which nodes will look for it."""
    run, chain = context.run, context.chain
    ballot = Ballot.read(run, chain, chain.finalized())
    buckets = [*ballot.addresses.values(), run.address]
    return HistoryReader(run.at(ballot.window), context.finder.store, peers=buckets)


def _whole_list(run: Run, backups: Backups) -> bytes:
    """The run's amendments so far. Adding to a shorter list would silently undo the ones that it lacks."""
    held = backups.in_bucket(run.paths.amendments, Amendments.MAX_BYTES + 1)
    if held is not None and held != (run.amendments.data if run.amendments else None):
        raise Outage("the bucket's address still serves an older list of amendments; try again in a minute")
    longest = backups.amendments(run)
    known = max(len(longest.doc.changes) if longest else 0, backups.revision_in_use(run))
    if held is None or len(run.manifests.changes) < known:
        raise UserError(
            f"the amendments of run {run.paths.run} are missing from the bucket, in whole or in part; first "
            "restore them with `gauntlet run create` and the settings that made the run"
        )
    return held
