"""The checks of the run itself: its manifest, and whether its model can move."""

from neurons.errors import Caution, UserError
from neurons.protocol import summary
from neurons.protocol.amendments import describe_voters
from neurons.protocol.finality import is_majority
from neurons.run import Run
from neurons.service.station import Station
from neurons.service.status import Quorum, RunProgress


def manifest(station: Station, role: str) -> str:
    run = station.run
    require_this_protocol(run)
    training = summary.training(run.manifest.inner, run.manifest.outer.steps, run.manifest.data)
    return f"run {run.manifest.name} ({run.keys.run}), signed by the owner: {training}"


def require_this_protocol(run: Run) -> None:
    if not run.manifest.voters:
        raise UserError(
            f"run {run.keys.run} is of an earlier release, which named no voters, so it cannot go on; its "
            f'owner can continue its model in a new run, with model.from_run = "{run.keys.run}" in run.toml '
            "and `gauntlet run create --replace`"
        )


def voter(station: Station, role: str) -> str:
    voters = station.run.manifest.voters
    if role != "validator":
        return f"the voters are {describe_voters(voters)}"
    if station.hotkey not in voters:
        raise Caution(
            f"this hotkey is not a voter, so it scores and sets weights, but the model waits for "
            f"{describe_voters(voters)}; the owner can change that with `gauntlet run amend --voters`"
        )
    alone = "which is a majority" if is_majority([station.hotkey], voters) else "and a step needs over half"
    return f"this hotkey has {voters[station.hotkey] / sum(voters.values()):.0%} of the weight, {alone}"


def quorum(station: Station, role: str) -> str:
    run, chain = station.run, station.chain
    progress = RunProgress.read(run, chain, station.finder.store)
    if progress.step >= run.manifest.outer.steps:
        raise Caution("the run's schedule has ended, so nothing is earned until the owner publishes another")
    found = Quorum.read(run, chain, progress.stall, joining=station.hotkey if role == "validator" else None)
    if not found.met:
        raise Caution(
            f"the run has no quorum: {found}. Until it has, the model stands still; start the validators of "
            f"{', '.join(found.absent)}, or the owner can name others with `gauntlet run amend --voters`"
        )
    # The absence of a voter that is about to start is no news to it.
    if progress.stall and station.hotkey not in progress.stall.voters:
        raise Caution(f"the run is stalled: {progress.stall.reason}. {progress.stall.remedy}")
    return str(found)
