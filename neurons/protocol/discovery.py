"""Finding a run from the chain alone: the owner's commitment names a bucket, and its pointer the run."""

import re
from contextlib import suppress
from dataclasses import dataclass

from neurons import protocol
from neurons.chain import Chain
from neurons.common.errors import FormatError, NewerFormat, Outage, UserError, outdated
from neurons.protocol import paths
from neurons.protocol.commitments import Commitment
from neurons.protocol.documents import read_signed
from neurons.protocol.pointers import Pointer
from neurons.protocol.run import Run
from neurons.storage import Store, StoreError

TIMEOUT_S = 15.0
RESTORE = "the subnet's owner can restore it with `gauntlet run create` and the settings that made the run"


class NoRun(UserError):
    def __init__(self, netuid: int, cause: str) -> None:
        super().__init__(
            f"no run is published on subnet {netuid}: {cause}. Check --network and --netuid; "
            "if they are right, its owner must run `gauntlet run create`, which also restores a lost run"
        )


@dataclass(frozen=True)
class RunFinder:
    chain: Chain
    store: Store
    netuid: int

    @property
    def pointer_key(self) -> str:
        return paths.pointer(self.chain.block_hash(0), self.netuid)

    def run(self, named: str | None = None) -> Run:
        """The current run, or one named as ID or ID@ADDRESS, under the amendment that holds now."""
        block = self.chain.finalized()
        owner = self.chain.metagraph(block).owner_hotkey
        if named is None:
            address, pointer = self.current(block)
            run_id = pointer.run
        else:
            run_id, _, address = named.strip().partition("@")
            if not re.fullmatch("[0-9a-f]{16,64}", run_id):
                raise UserError("--run takes a run's id, or its first 16 digits, and optionally @ADDRESS")
            address = address or self.owner_address(block)
        try:
            run = Run.open(self.store, address, run_id, owner).refreshed(self.store)
        except Outage as error:
            remedy = f"{'check the id' if named else 'try again'}. If a file is lost, {RESTORE}"
            raise Outage(f"cannot open run {run_id[:16]}: {error}; {remedy}") from error
        return run.at(run.manifests.at(block).number)

    def current(self, block: int) -> tuple[str, Pointer]:
        """The owner's bucket, and the pointer in it."""
        if (needed := self.chain.metagraph(block).weights_version) > protocol.VERSION:
            raise outdated(f"it asks for version {needed}, and this is {protocol.VERSION}")
        address = self.owner_address(block)
        pointer = self.pointer(address, block)
        if pointer is None:
            raise NoRun(self.netuid, "the owner's bucket names none")
        if pointer.protocol > protocol.VERSION:
            raise outdated(f"its run needs version {pointer.protocol}, and this is {protocol.VERSION}")
        return address, pointer

    def owner_address(self, block: int) -> str:
        slot = self.chain.commitments(block).get(self.chain.metagraph(block).owner_hotkey)
        if slot is None:
            raise NoRun(self.netuid, "the owner has named no bucket on chain")
        try:
            return Commitment.decode(slot.data).address
        except NewerFormat as error:
            raise outdated(error) from error
        except FormatError as error:
            raise NoRun(self.netuid, "the owner's commitment is not Gauntlet's") from error

    def pointer(self, address: str, block: int) -> Pointer | None:
        try:
            data = self.store.read(address, self.pointer_key, limit=Pointer.MAX_BYTES, timeout_s=TIMEOUT_S)
            pointer = None if data is None else read_signed(Pointer, data).doc
        except NewerFormat as error:
            raise outdated(error) from error
        except (StoreError, FormatError) as error:
            raise Outage(
                f"cannot read the owner's pointer: {error}; try again. If it is damaged, {RESTORE}"
            ) from error
        ours = self.chain.metagraph(block).owner_hotkey, self.chain.block_hash(0), self.netuid
        return pointer if pointer and (pointer.owner, pointer.genesis, pointer.netuid) == ours else None


def all_commitments(chain: Chain, block: int) -> dict[str, Commitment]:
    """Every registered hotkey's commitment, of whatever run, largest stake first."""
    neurons, slots, commitments = chain.metagraph(block).neurons, chain.commitments(block), {}
    for hotkey in sorted(neurons.keys() & slots.keys(), key=lambda h: (-neurons[h].stake, neurons[h].uid)):
        with suppress(FormatError):
            commitments[hotkey] = Commitment.decode(slots[hotkey].data)
    return commitments
