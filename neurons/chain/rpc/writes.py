"""Getting one call into a block, at most once, over a connection that may fail at any point."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import bittensor as bt
from bittensor._transport.contract import InclusionReport
from bittensor._transport.errors import SubstrateRequestException
from bittensor.intents.base import BuiltCall
from bittensor.result import chain_error_from_substrate_request
from bittensor.sp_core import Keypair

from neurons.chain import ChainError, MayNotSetWeights, Metagraph
from neurons.chain.rpc import eras, failures, fields, reads
from neurons.chain.rpc.blocks import BlockIndex
from neurons.chain.rpc.connection import Substrate
from neurons.chain.rpc.pacing import Clock

SIGNINGS = 4
WEIGHTS_LIFE_BLOCKS = 32
INVALID_TRANSACTION = 1010
# The pool's words for a nonce that another process took, an era that ran out, or a runtime that changed.
SIGN_AGAIN = {"Stale", "Future", "PriorityTooLow", "Usurped", "Invalid", "BadProof", "AncientBirthBlock"}
HINTS = {
    "AccountNotAllowedCommit": "the hotkey is not registered on this subnet",
    "FreeCommitmentDisabled": "this subnet charges for commitments; its owner must switch that off",
    "SpaceLimitExceeded": "this epoch's budget for commitments is spent",
}


@dataclass(frozen=True)
class Sender:
    """What every write of one hotkey needs."""

    key: Keypair
    netuid: int
    blocks: BlockIndex
    clock: Clock


class Write(ABC):
    def __init__(self, sender: Sender) -> None:
        self.sender = sender
        self.hotkey = sender.key.ss58_address
        self.unanswered: int | None = None  # the nonce of a copy that was sent, and may yet land
        self._began = 0  # the head before the first such copy was sent

    @abstractmethod
    def expires(self, head: int) -> int: ...

    @abstractmethod
    async def encode(self, substrate: Substrate) -> Any: ...

    @abstractmethod
    async def landed_in(self, substrate: Substrate, at: str) -> int:
        """The block of the last such write, in the state at that hash; 0 if there is none."""

    async def attempt(self, substrate: Substrate) -> None:
        rejection = None
        for _ in range(SIGNINGS):
            nonce = None
            if self.unanswered is not None:
                nonce = await self._nonce_to_resend(substrate, self.unanswered)
                if nonce is None:
                    return
            if (rejection := await self._submit(substrate, nonce)) is None:
                return
        raise ChainError(f"{rejection}: the chain turned the write away {SIGNINGS} times")

    async def _nonce_to_resend(self, substrate: Substrate, sent: int) -> int | None:
        """A nonce with which at most one copy can land, or None if the unanswered copy has landed."""
        while True:
            at = await substrate.block_hash()
            if await self.landed_in(substrate, at) > self._began:
                return None
            used = (await substrate.query("System", "Account", [self.hotkey], at))["nonce"]
            nonce = await self._next_nonce(substrate)
            if used > sent or nonce <= sent:  # The copy was refused, or it never reached the pool.
                return nonce
            await self.sender.clock.sleep(await substrate.block_time() / 2)

    async def _submit(self, substrate: Substrate, nonce: int | None) -> str | None:
        """Sign and send the write. Returns the name of a rejection that signing again may cure, if any."""
        final = await self.sender.blocks.finalized(substrate)
        head = await self.sender.blocks.head(substrate)
        if self.unanswered is None:
            self._began = head
        era = eras.choose(final, head, self.expires(head))
        call = await self.encode(substrate)
        nonce = await self._next_nonce(substrate) if nonce is None else nonce
        signed = await substrate.connection.create_signed_extrinsic(
            call, self.sender.key, era={"period": era.period, "current": era.birth}, nonce=nonce
        )
        earlier = self.unanswered
        self.unanswered = nonce
        try:
            report = await substrate.connection.submit_extrinsic(signed, wait_for_inclusion=True)
        except SubstrateRequestException as error:
            if (name := _rejection(error)) is None:
                raise
            self.unanswered = earlier
            if name in SIGN_AGAIN:
                return name
            raise ChainError(f"{name}: {failures.plain(error)}") from None
        self.unanswered = None
        _require_success(report)
        return None

    async def _next_nonce(self, substrate: Substrate) -> int:
        """We ask the node each time, because another process may sign with this hotkey."""
        return int(await substrate.connection.get_account_next_index(self.hotkey, use_cache=False))


def _rejection(error: SubstrateRequestException) -> str | None:
    """The name under which the pool turned the write away, or None if the write may still be there."""
    name = chain_error_from_substrate_request(error).name
    is_invalid = failures.rpc_code(error) == INVALID_TRANSACTION
    return (name or "InvalidTransaction") if is_invalid or name in SIGN_AGAIN else None


def _require_success(report: InclusionReport) -> None:
    if not report.is_success:
        error = report.error_message or {}
        name = error.get("name", "Failed")
        docs = error.get("docs") or "the chain refused the write"
        detail = HINTS.get(name) or (docs if isinstance(docs, str) else " ".join(docs))
        raise ChainError(failures.plain(f"{name}: {detail}"))


class CommitmentWrite(Write):
    def __init__(self, sender: Sender, data: bytes, expires: int) -> None:
        super().__init__(sender)
        self._data = data
        self._expires = expires

    def expires(self, head: int) -> int:
        return self._expires

    async def encode(self, substrate: Substrate) -> Any:
        call = bt.calls.Commitments.set_commitment(self.sender.netuid, {"fields": fields.split(self._data)})
        return await substrate.connection.compose_call(*call)

    async def landed_in(self, substrate: Substrate, at: str) -> int:
        slot = await reads.slot(substrate, self.sender.netuid, self.hotkey, at)
        return slot.block if slot is not None and slot.data == self._data else 0


class WeightsWrite(Write):
    def __init__(self, sender: Sender, weights: Mapping[int, float], version_key: int) -> None:
        super().__init__(sender)
        self._weights = dict(sorted(weights.items()))
        self._version_key = version_key

    def expires(self, head: int) -> int:
        return head + WEIGHTS_LIFE_BLOCKS

    async def encode(self, substrate: Substrate) -> Any:
        graph = await reads.metagraph(substrate, self.sender.netuid, None)
        await self._require_permit(substrate, graph)
        if graph.commit_reveal:
            self._require_revealable(graph)
        intent = bt.SetWeights(
            netuid=self.sender.netuid,
            uids=list(self._weights),
            weights=list(self._weights.values()),
            version_key=self._version_key,
        )
        built = await intent.build(substrate, self.sender.key)
        return built.call if isinstance(built, BuiltCall) else built

    async def landed_in(self, substrate: Substrate, at: str) -> int:
        me = (await reads.metagraph(substrate, self.sender.netuid, at)).neurons.get(self.hotkey)
        return me.weights_set_at if me is not None and me.weights_set_at > me.registered_at else 0

    async def _require_permit(self, substrate: Substrate, graph: Metagraph) -> None:
        """Without one, encrypted weights are accepted and dropped an epoch later. The owner needs none."""
        me = graph.neurons.get(self.hotkey)
        if me is None or self.hotkey == graph.owner_hotkey:
            return
        if me.stake < (threshold := await reads.stake_threshold(substrate)):
            raise MayNotSetWeights(f"NotEnoughStakeToSetWeights: {me.stake:,} rao of {threshold:,}")
        if not me.permit:
            raise MayNotSetWeights(f"NeuronNoValidatorPermit: {self.hotkey}")

    def _require_revealable(self, graph: Metagraph) -> None:
        """The chain cannot see into encrypted weights. It would take these, and drop them an epoch later."""
        if self._version_key < graph.weights_version:
            raise ChainError(f"IncorrectWeightVersionKey: the subnet asks for {graph.weights_version}")
        if not all(0 <= uid < len(graph.neurons) for uid in self._weights):
            raise ChainError("UidVecContainInvalidOne")
