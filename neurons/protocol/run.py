"""A run: its signed manifest, and the owner's bucket that holds its data and first model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from neurons.chain import Chain
from neurons.common.errors import Outage, outdated
from neurons.consensus.tally import Ballot
from neurons.protocol.amendments import Amendments, ManifestHistory
from neurons.protocol.assignment import Assignment
from neurons.protocol.certificates import Final
from neurons.protocol.commitments import Commitment, Commitments, Kind
from neurons.protocol.documents import FormatError, NewerFormat, Signed, Signer, read_signed, sign
from neurons.protocol.manifest import Manifest
from neurons.protocol.paths import RunPaths
from neurons.protocol.windows import Window
from neurons.storage import Store
from neurons.storage.fetch import fetch

# torch takes seconds to load, and a run can be found and looked at without it.
if TYPE_CHECKING:
    from torch import Tensor

    from neurons.training.shards import Dataset

MANIFEST_TIMEOUT_S = 60.0
AMENDMENTS_TIMEOUT_S = 15.0


@dataclass(frozen=True)
class RunArtifacts:
    """All that an owner publishes."""

    manifest: Signed[Manifest]
    tokenizer: bytes
    shards: Mapping[str, bytes]  # by digest
    params: Mapping[str, "Tensor"]


@dataclass(frozen=True)
class Run:
    signed: Signed[Manifest]
    address: str
    amendments: Signed[Amendments] | None = None
    revision: int = 0  # which one `manifest` gives

    @classmethod
    def publish(cls, store: Store, draft: RunArtifacts, owner: Signer) -> "Run":
        """The manifest goes last, so whoever can read it can read the rest."""
        from neurons.checkpoint import checkpoint_files

        run = cls(draft.manifest, store.address)
        store.write(run.paths.tokenizer, draft.tokenizer)
        for digest, shard in draft.shards.items():
            store.write(run.paths.shard(digest), shard)
        checkpoint_files.save(store, run.paths, draft.params)
        empty = Amendments(run=run.id, owner=owner.ss58_address, changes=())
        store.write(run.paths.amendments, sign(empty, owner).data)
        store.write(run.paths.manifest, draft.manifest.data)
        return run

    @classmethod
    def open(cls, store: Store, address: str, run_id: str, owner: str) -> "Run":
        """`owner` is the subnet's owner hotkey, as the chain gives it. An id's first 16 digits will do."""

        def parse(data: bytes) -> Signed[Manifest]:
            try:
                manifest = read_signed(Manifest, data)
            except NewerFormat as error:
                raise outdated(error) from error
            if not manifest.digest.startswith(run_id):
                raise FormatError(f"the manifest is that of run {manifest.digest}")
            if manifest.doc.owner != owner:
                raise FormatError(
                    f"the manifest is signed by {manifest.doc.owner}, not by the subnet's owner"
                )
            return manifest

        place = address, RunPaths(run_id[:16]).manifest
        return cls(
            fetch(store, [place], parse, limit=Manifest.MAX_BYTES + 1, timeout_s=MANIFEST_TIMEOUT_S), address
        )

    @property
    def id(self) -> str:
        return self.signed.digest

    @property
    def manifest(self) -> Manifest:
        return self.manifests.revisions[self.revision]

    @cached_property
    def manifests(self) -> ManifestHistory:
        return ManifestHistory(self.signed, self.amendments)

    def at(self, window: int) -> "Run":
        """Under the revision that holds in this window."""
        return self.under(self.manifests.revision(window))

    def under(self, revision: int) -> "Run":
        if revision >= len(self.manifests.revisions):
            raise Outage(f"amendment {revision} is not in the owner's bucket")
        return self if revision == self.revision else replace(self, revision=revision)

    def refreshed(self, store: Store) -> "Run":
        """With the amendments that the owner has published by now."""
        limit = Amendments.MAX_BYTES + 1
        data = store.read(self.address, self.paths.amendments, limit=limit, timeout_s=AMENDMENTS_TIMEOUT_S)
        if data is None and self.amendments is None and self.manifest.voters:
            # A run has a list from its start. Without it, we might obey voters that were since removed.
            raise Outage("the owner's bucket has lost the amendments; `gauntlet run create` restores them")
        if data is None or (self.amendments and data == self.amendments.data):
            return self
        try:
            fresh = replace(self, amendments=read_signed(Amendments, data))
            old, new = self.manifests.changes, fresh.manifests.changes
        except NewerFormat as error:
            raise outdated(error) from error
        except FormatError as error:
            raise Outage(f"the owner's amendments cannot be used: {error}") from error
        if old[: len(new)] != new[: len(old)]:
            raise Outage("the owner has rewritten an earlier amendment; restart the node to accept that")
        return fresh if len(new) >= len(old) else self  # a shorter list is an old copy

    @property
    def paths(self) -> RunPaths:
        return RunPaths.of(self.signed)

    def dataset(self, store: Store) -> "Dataset":
        from neurons.training.shards import Dataset

        return Dataset(self.manifest.data, store, self.address, self.paths)

    def assignment(self, chain: Chain, window: Window, applied: int = 0) -> Assignment:
        """`applied` is that of the head from which the window is trained."""
        seed = chain.block_hash(self.manifests.window(window.number - 1).commit) if window.number else self.id
        return Assignment(self.manifest, seed, applied)

    def commitments(self, chain: Chain, block: int) -> Commitments:
        return Commitments.read(chain.commitments(block), self.paths.run)

    def ballot(self, chain: Chain, block: int) -> Ballot:
        return Ballot.read(self.manifests, block, self.commitments(chain, block), chain.metagraph(block))

    def commitment(
        self, kind: Kind, window: Window, digest: str, address: str, head: Final | None = None
    ) -> bytes:
        post = Commitment(kind=kind, run=self.paths.run, window=window.number, digest=digest, address=address)
        if head:
            post = replace(post, head_window=head.window, head=head.step[:16])
        return post.encode()
