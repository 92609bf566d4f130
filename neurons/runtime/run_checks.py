"""The checks of the run itself: its manifest, and whether its model can move."""

from neurons.common.errors import Caution, UserError
from neurons.protocol import summary
from neurons.protocol.amendments import describe_voters
from neurons.protocol.certificates import is_majority
from neurons.protocol.run import Run
from neurons.runtime.context import NodeContext
from neurons.runtime.status import Quorum, RunProgress


def manifest(context: NodeContext, role: str) -> str:
    run = context.run
    require_this_protocol(run)
    training = summary.training(run.manifest.inner, run.manifest.outer.steps, run.manifest.data)
    return f"run {run.manifest.name} ({run.paths.run}), signed by the owner: {training}"


def require_this_protocol(run: Run) -> None:
    if not run.manifest.voters:
        raise UserError(
            f"run {run.paths.run} is of an earlier release, which named no voters, so it cannot go on; its "
            f'owner can continue its model in a new run, with model.from_run = "{run.paths.run}" in run.toml '
            "and `gauntlet run create --replace`"
        )


def voter(context: NodeContext, role: str) -> str:
    voters = context.run.manifest.voters
    if role != "validator":
        return f"the voters are {describe_voters(voters)}"
    if context.hotkey not in voters:
        raise Caution(
            f"this hotkey is not a voter, so it scores and sets weights, but the model waits for "
            f"{describe_voters(voters)}; the owner can change that with `gauntlet run amend --voters`"
        )
    alone = "which is a majority" if is_majority([context.hotkey], voters) else "and a step needs over half"
    return f"this hotkey has {voters[context.hotkey] / sum(voters.values()):.0%} of the weight, {alone}"


def quorum(context: NodeContext, role: str) -> str:
    run, chain = context.run, context.chain
    progress = RunProgress.read(run, chain, context.finder.store)
    if progress.step >= run.manifest.outer.steps:
        raise Caution("the run's schedule has ended, so nothing is earned until the owner publishes another")
    found = Quorum.read(run, chain, progress.stall, joining=context.hotkey if role == "validator" else None)
    if not found.met:
        raise Caution(
            f"the run has no quorum: {found}. Until it has, the model stands still; start the validators of "
            f"{', '.join(found.absent)}, or the owner can name others with `gauntlet run amend --voters`"
        )
    # The absence of a voter that is about to start is no news to it.
    if progress.stall and context.hotkey not in progress.stall.voters:
        raise Caution(f"the run is stalled: {progress.stall.reason}. {progress.stall.remedy}")
    return str(found)
