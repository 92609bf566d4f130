"""All that makes up a run, held in memory, and publishing it to an empty bucket."""

from collections.abc import Mapping
from dataclasses import dataclass

from neurons.checkpoint import checkpoint_files
from neurons.protocol.amendments import Amendments
from neurons.protocol.documents import Signed, Signer, sign
from neurons.protocol.manifest import Manifest
from neurons.protocol.run import Run
from neurons.storage import Store
from neurons.training.master_params import MasterParams
from neurons.training.model import Params


@dataclass(frozen=True)
class RunArtifacts:
    manifest: Signed[Manifest]
    tokenizer: bytes
    shards: Mapping[str, bytes]  # by digest
    params: Params


def publish_run(store: Store, artifacts: RunArtifacts, owner: Signer) -> Run:
    """The manifest goes last, so whoever can read it can read the rest."""
    run = Run(artifacts.manifest, store.address)
    store.write(run.paths.tokenizer, artifacts.tokenizer)
    for digest, shard in artifacts.shards.items():
        store.write(run.paths.shard(digest), shard)
    checkpoint_files.save(store, run.paths, MasterParams(artifacts.params))
    empty = Amendments(run=run.id, owner=owner.ss58_address, changes=())
    store.write(run.paths.amendments, sign(empty, owner).data)
    store.write(run.paths.manifest, artifacts.manifest.data)
    return run
