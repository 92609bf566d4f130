"""The checks of the run itself: its manifest, and whether its model can move."""

from neurons.errors import Caution
from neurons.feedback import Feedback
from neurons.protocol import summary
from neurons.service.station import Station
from neurons.service.status import Quorum


def manifest(station: Station, role: str) -> str:
    run = station.run
    named = run.manifest.agreement.validators
    if role == "validator" and named is not None and station.hotkey not in named:
        raise Caution(
            "the run names its validators, and not this hotkey; its weights count, its votes do not"
        )
    training = summary.training(run.manifest.inner, run.manifest.outer.steps, run.manifest.data)
    return f"run {run.manifest.name} ({run.keys.run}), signed by the owner: {training}"


def quorum(station: Station, role: str) -> str:
    found = Quorum.read(station.run, station.chain, joining=station.hotkey if role == "validator" else None)
    if found.met:
        return str(found)
    run = station.run
    validators = run.ballot(station.chain, station.chain.finalized()).addresses
    catalog = next(Feedback(station.finder.store, run.id, validators).catalogs(), None)
    if catalog and catalog.checkpoints[-1].applied >= run.manifest.outer.steps:
        raise Caution("the run's schedule has ended, so nothing is earned until the owner publishes another")
    raise Caution(
        f"the run has no quorum: {found}. Until it has, the model stands still; "
        "start a validator, or add stake to one"
    )
