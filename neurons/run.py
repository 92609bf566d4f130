"""A run: its signed manifest, and the owner's bucket that holds its data and first model."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from neurons.chain import Chain
from neurons.protocol.assignment import Assignment
from neurons.protocol.commitments import Board, Commitment, Kind
from neurons.protocol.documents import FormatError, Signed, read_signed
from neurons.protocol.keys import Keys
from neurons.protocol.manifest import Manifest
from neurons.protocol.steps import Ballot
from neurons.protocol.windows import Window
from neurons.storage import Store
from neurons.storage.fetch import fetch
from neurons.training import checkpoints
from neurons.training.shards import Dataset

MANIFEST_TIMEOUT_S = 60.0


@dataclass(frozen=True)
class Draft:
    """All that an owner publishes."""

    manifest: Signed[Manifest]
    tokenizer: bytes
    shards: Mapping[str, bytes]  # by digest
    params: Mapping[str, Tensor]


@dataclass(frozen=True)
class Run:
    signed: Signed[Manifest]
    address: str

    @classmethod
    def publish(cls, store: Store, draft: Draft) -> "Run":
        """The manifest goes last, so whoever can read it can read the rest."""
        run = cls(draft.manifest, store.address)
        store.write(run.keys.tokenizer, draft.tokenizer)
        for digest, shard in draft.shards.items():
            store.write(run.keys.shard(digest), shard)
        checkpoints.save(store, run.keys, draft.params)
        store.write(run.keys.manifest, draft.manifest.data)
        return run

    @classmethod
    def open(cls, store: Store, address: str, run_id: str, owner: str) -> "Run":
        """`owner` is the subnet's owner hotkey, as the chain gives it."""

        def parse(data: bytes) -> Signed[Manifest]:
            manifest = read_signed(Manifest, data)
            if manifest.digest != run_id:
                raise FormatError(f"the manifest is that of run {manifest.digest}")
            if manifest.doc.owner != owner:
                raise FormatError(
                    f"the manifest is signed by {manifest.doc.owner}, not by the subnet's owner"
                )
            return manifest

        place = address, Keys(run_id[:16]).manifest
        return cls(
            fetch(store, [place], parse, limit=Manifest.MAX_BYTES + 1, timeout_s=MANIFEST_TIMEOUT_S), address
        )

    @property
    def id(self) -> str:
        return self.signed.digest

    @property
    def manifest(self) -> Manifest:
        return self.signed.doc

    @property
    def keys(self) -> Keys:
        return Keys(self.id[:16])

    def dataset(self, store: Store) -> Dataset:
        return Dataset(self.manifest.data, store, self.address, self.keys)

    def assignment(self, chain: Chain, window: Window) -> Assignment:
        if window.number == 0:
            return Assignment(self.manifest, self.id)
        return Assignment(
            self.manifest, chain.block_hash(self.manifest.timing.window(window.number - 1).seal)
        )

    def board(self, chain: Chain, block: int) -> Board:
        return Board.read(chain.commitments(block), self.keys.run)

    def ballot(self, chain: Chain, block: int) -> Ballot:
        return Ballot.read(self.manifest, self.board(chain, block), chain.metagraph(block))

    def commitment(self, kind: Kind, window: Window, digest: str, address: str) -> bytes:
        return Commitment(
            kind=kind, run=self.keys.run, window=window.number, digest=digest, address=address
        ).encode()
