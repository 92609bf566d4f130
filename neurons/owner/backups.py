"""The owner's signed documents outside its bucket: in --state-dir, and with the validators.

Every copy is checked against the owner's signature or a hash, so it does not matter who serves it.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from neurons.common.errors import FormatError, NewerFormat, Outage, UserError, outdated
from neurons.protocol.amendments import Amendments, ManifestHistory
from neurons.protocol.commitments import Commitment, Kind
from neurons.protocol.discovery import TIMEOUT_S, RunFinder, all_commitments
from neurons.protocol.documents import Signed, read_signed
from neurons.protocol.manifest import Manifest
from neurons.protocol.run import Run
from neurons.records.published import PublishedRecords
from neurons.storage import Store, StoreError
from neurons.storage.folder import FolderStore

Place = tuple[Store, str]  # a store, and an address that it can read

MOST_VALIDATORS = 16  # Those with the most stake are asked.
# The owner's copies have a folder of their own. A validator's copies follow the bucket, so an older list of
# amendments could replace them.
OWNERS_FOLDER = "owner"


@dataclass(frozen=True)
class Backups:
    """It shows the chain as it was when first asked, so make one for each command."""

    finder: RunFinder
    bucket: Store | None = None  # A dry run has none.
    folder: Path | None = None  # the owner's folder under --state-dir

    @cached_property
    def block(self) -> int:
        return self.finder.chain.finalized()

    @cached_property
    def owner(self) -> str:
        return self.finder.chain.metagraph(self.block).owner_hotkey

    @cached_property
    def commitments(self) -> dict[str, Commitment]:
        return all_commitments(self.finder.chain, self.block)

    @cached_property
    def validators(self) -> dict[str, Commitment]:
        every = (
            (hotkey, commitment)
            for hotkey, commitment in self.commitments.items()
            if commitment.kind is not Kind.UPDATE
        )
        return dict(islice(every, MOST_VALIDATORS))

    @cached_property
    def places(self) -> list[Place]:
        """Where copies may lie: the owner's buckets, then the state folders, then validators' buckets."""
        owners = [self.bucket.address] if self.bucket else []
        if self.owner in self.commitments:
            owners.append(self.commitments[self.owner].address)
        others = [
            commitment.address for commitment in self.validators.values() if commitment.address not in owners
        ]
        return [
            *((self.finder.store, address) for address in dict.fromkeys(owners)),
            *self._folders(),
            *((self.finder.store, address) for address in dict.fromkeys(others)),
        ]

    def _folders(self) -> list[Place]:
        """The owner's copies, and those of every node that shares its --state-dir."""
        if self.folder is None:
            return []
        state_dir = self.folder.parent
        nodes = sorted(path.parent.name for path in state_dir.glob("*/runs"))
        stores = [FolderStore(self.folder, OWNERS_FOLDER), *(FolderStore(state_dir, name) for name in nodes)]
        return [(store, store.address) for store in stores]

    def keep(self, key: str, data: bytes) -> None:
        """Write the owner's copy in --state-dir, which `kept` reads."""
        if self.folder is None or self.kept(key, len(data) + 1) == data:
            return
        try:
            FolderStore(self.folder, OWNERS_FOLDER).write(key, data)
        except StoreError as error:
            raise UserError(
                f"{error}; make room for the owner's copies, or give another --state-dir"
            ) from error

    def kept(self, key: str, limit: int) -> bytes | None:
        if self.folder is None:
            return None
        store = FolderStore(self.folder, OWNERS_FOLDER)
        return _read((store, store.address), key, limit)

    def in_bucket(self, key: str, limit: int) -> bytes | None:
        """Raises an Outage if the public address does not show what the owner's bucket holds."""
        if self.bucket is None or (size := self.bucket.sizes(key).get(key)) is None:
            return None
        data = self.bucket.read(self.bucket.address, key, limit=limit, timeout_s=10 * TIMEOUT_S)
        if data is None or len(data) != min(size, limit):
            raise Outage(f"the bucket's address still serves an older {key}; try again in a minute")
        return data

    def manifest(self, run_id: str) -> Signed[Manifest] | None:
        def read(place: Place) -> Signed[Manifest] | None:
            with suppress(Outage, UserError):
                return Run.open(*place, run_id, self.owner).signed
            return None

        # The first place nearly always has it. The rest are asked in parallel, since some may not answer.
        for places in self.places[:1], self.places[1:]:
            if found := next(filter(None, self.finder.store.map(read, places)), None):
                return found
        return None

    def amendments(self, run: Run) -> Signed[Amendments] | None:
        """The longest list that the owner has signed. Raises an Outage if its own bucket cannot be read."""
        key = run.paths.amendments
        limit = Amendments.MAX_BYTES + 1
        own = self.in_bucket(key, limit)
        copies = self.finder.store.map(lambda place: _read(place, key, limit), self.places)
        lists = []
        for data in dict.fromkeys(filter(None, [own, *copies])):
            try:
                signed = read_signed(Amendments, data)
                # This refuses a list that the owner did not sign for this run.
                ManifestHistory(run.signed, signed)
            except FormatError as error:
                if isinstance(error, NewerFormat) and data == own:
                    raise outdated(error) from error
            else:
                lists.append(signed)
        return max(lists, key=lambda signed: len(signed.doc.changes), default=None)

    def revision_in_use(self, run: Run) -> int:
        """The least number of amendments, by the owner's own latest record. Another validator's could lie."""
        own = {self.owner: self.commitments[self.owner].address} if self.owner in self.commitments else {}
        record = PublishedRecords(self.finder.store, run.id, own).latest_record()
        return record.proposed.revision if record else 0


def _read(place: Place, key: str, limit: int) -> bytes | None:
    store, address = place
    with suppress(StoreError):
        return store.read(address, key, limit=limit, timeout_s=TIMEOUT_S)
    return None
