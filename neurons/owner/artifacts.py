"""The files that make up a run, and how they are written and read back."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from neurons.checkpoint import checkpoint_files
from neurons.owner.backups import Place
from neurons.protocol.amendments import Amendments
from neurons.protocol.documents import Signed, Signer, sign
from neurons.protocol.manifest import Manifest
from neurons.protocol.run import Run
from neurons.storage import Store
from neurons.storage.fetch import NotFound
from neurons.training import model
from neurons.training.master_params import MasterParams
from neurons.training.model import Params

PARALLEL_SHARDS = 8  # This many are in memory at once.


@dataclass(frozen=True)
class RunArtifacts:
    manifest: Signed[Manifest]
    tokenizer: bytes
    shards: Mapping[str, bytes]  # by digest
    params: Params


def publish_run(store: Store, artifacts: RunArtifacts, owner: Signer) -> Run:
    """Fill an empty bucket, for nodes that are handed the run. `Publisher` also names it on chain."""
    run = Run(artifacts.manifest, store.address)
    write_shards(store, run, artifacts.shards, artifacts.shards.keys())
    store.write(run.paths.tokenizer, artifacts.tokenizer)
    write_first_model(store, run, artifacts.params)
    store.write(run.paths.amendments, no_amendments(run, owner).data)
    # The manifest goes last, so whoever can read it can read the rest.
    store.write(run.paths.manifest, run.signed.data)
    return run


def write_shards(store: Store, run: Run, shards: Mapping[str, bytes], digests: Iterable[str]) -> None:
    remaining = iter(digests)
    while group := list(islice(remaining, PARALLEL_SHARDS)):
        store.map(lambda digest: store.write(run.paths.shard(digest), shards[digest]), group)


def write_first_model(store: Store, run: Run, params: Params) -> None:
    checkpoint_files.save(store, run.paths, MasterParams(params))


def read_model(run: Run, digest: str, places: Iterable[Place]) -> Params | None:
    """The run's checkpoint with this hash, from the first place that has it whole."""
    like = model.parameters(model.build(run.manifest.model, "meta"))
    for store, address in places:
        with suppress(NotFound):
            return checkpoint_files.read(checkpoint_files.Source(store, address), run.paths, digest, like)
    return None


def no_amendments(run: Run, owner: Signer) -> Signed[Amendments]:
    """A run starts with an empty list, so that a missing list always means a lost one."""
    return sign(Amendments(run=run.id, owner=owner.ss58_address, changes=()), owner)
