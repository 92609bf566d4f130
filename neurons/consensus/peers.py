"""Reading what other nodes publish. Every read has a cap on its bytes and a deadline."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import sparseloco
from neurons.common.errors import Outage
from neurons.consensus.history import read_step
from neurons.protocol.documents import Signed, read_signed
from neurons.protocol.run import Run
from neurons.protocol.steps import Contribution, OuterStep
from neurons.protocol.uploads import PREFIX_BYTES, Header, Upload, read_header
from neurons.protocol.votes import Vote
from neurons.protocol.windows import FINALITY_BLOCKS, MOMENTS_A_BLOCK
from neurons.storage import Store, StoreError
from neurons.storage.fetch import NotFound, Place, fetch

CANARY = b"gauntlet canary\n"
CANARY_READS = 16
LEAST_TIMEOUT_S = 1.0  # for chains with fast blocks


@dataclass(frozen=True)
class Update:
    """An upload that is the one that was committed, and whose payload is valid."""

    upload: Upload
    payload: sparseloco.Payload


class PeerClient:
    """Each method tries its places in turn, and raises NotFound if none has the right bytes."""

    def __init__(self, run: Run, store: Store, layout: sparseloco.Layout, block_time_s: float) -> None:
        self.run = run
        self.store = store
        self.layout = layout
        self.block_time_s = block_time_s
        self.max_payload_bytes = sparseloco.max_payload_bytes(layout, run.manifest.outer.k)
        self.max_values = int(layout.capacity(run.manifest.outer.k).sum())
        # These are shares of the whole phase, so that a slow validator does not shorten a miner's time.
        # A header and a payload, each tried twice, fit into the phase with time to spare.
        phase_s = run.manifest.timing.propose_blocks * block_time_s
        self.short_timeout_s = max(phase_s / 16, LEAST_TIMEOUT_S)
        self.payload_timeout_s = phase_s / 4
        # A miner's link may be much slower than the validators', by which that phase is sized.
        self.mirror_timeout_s = max(
            self.payload_timeout_s, run.manifest.timing.download_blocks * block_time_s
        )

    def under(self, run: Run) -> "PeerClient":
        """For another revision, whose k and phases may differ."""
        return self if run is self.run else PeerClient(run, self.store, self.layout, self.block_time_s)

    def header(self, places: Iterable[Place], digest: str) -> Signed[Header]:
        return fetch(
            self.store,
            places,
            lambda data: read_header(data, digest),
            limit=PREFIX_BYTES,
            timeout_s=self.short_timeout_s,
        )

    def update(
        self, places: Iterable[Place], digest: str, timeout_s: float | None = None, tries: int = 1
    ) -> Update:
        """Raises PayloadError if the committed bytes themselves are bad. No other place is then tried."""
        upload = fetch(
            self.store,
            places,
            lambda data: Upload.decode(data, digest),
            limit=PREFIX_BYTES + self.max_payload_bytes,
            timeout_s=timeout_s or self.payload_timeout_s,
            tries=tries,
        )
        payload, k = sparseloco.Payload(upload.payload, self.layout), self.run.manifest.outer.k
        if payload.k != k:
            raise sparseloco.PayloadError(f"made with k={payload.k}; the run's k is {k}")
        return Update(upload, payload)

    def mirrored(self, addresses: Iterable[str], window: int, part: Contribution) -> Update:
        """One of a step's updates, from these validators' mirrors."""
        places = [(address, self.run.paths.mirror(window, part.hotkey)) for address in addresses]
        return self.update(places, part.header, self.mirror_timeout_s, tries=2)

    def step(self, addresses: Iterable[str], digest: str) -> OuterStep:
        return read_step(self.store, self.run.paths, addresses, digest, self.short_timeout_s)

    def proposal(self, address: str, window: int) -> OuterStep:
        # Both tries leave most of the vote's phase, or a bucket that hangs would cost us our vote.
        vote_s = (self.run.manifest.timing.vote_blocks - FINALITY_BLOCKS) * self.block_time_s
        timeout_s = min(self.short_timeout_s, max(vote_s / 8, LEAST_TIMEOUT_S))
        place = address, self.run.paths.proposal(window)
        limit = OuterStep.MAX_BYTES + 1
        return fetch(self.store, [place], OuterStep.decode, limit=limit, timeout_s=timeout_s, tries=2)

    def proposals(self, addresses: Mapping[str, str], window: int) -> dict[str, OuterStep]:
        """By hotkey, of those that serve one for this window."""

        def read(address: str) -> OuterStep | None:
            try:
                return self.proposal(address, window)
            except NotFound:
                return None

        steps = zip(addresses, self.store.map(read, list(addresses.values())), strict=True)
        return {hotkey: step for hotkey, step in steps if step and step.window == window}

    def votes(self, addresses: Mapping[str, str], window: int) -> dict[str, OuterStep]:
        """The steps that these voters have signed for the window. A bucket that hangs costs a moment."""
        timeout_s = max(self.block_time_s / MOMENTS_A_BLOCK, LEAST_TIMEOUT_S)

        def read(address: str) -> Vote | None:
            place, parse = (address, self.run.paths.vote), partial(read_signed, Vote)
            try:
                return fetch(self.store, [place], parse, limit=Vote.MAX_BYTES + 1, timeout_s=timeout_s).doc
            except NotFound:
                return None

        votes = zip(addresses, self.store.map(read, list(addresses.values())), strict=True)
        return {
            hotkey: vote.step
            for hotkey, vote in votes
            if vote and (vote.run, vote.voter, vote.step.window) == (self.run.id, hotkey, window)
        }

    def canary_losses(self, reads: int = CANARY_READS) -> int:
        """How many reads of our canary fail. That small object tests our own link and bucket."""

        def lost(_: int) -> bool:
            place = self.store.address, self.run.paths.canary
            try:
                return self.store.read(*place, limit=len(CANARY), timeout_s=self.short_timeout_s) != CANARY
            except StoreError:
                return True

        return sum(self.store.map(lost, range(reads)))

    def require_reads_work(self, reads: int = CANARY_READS) -> int:
        """As `canary_losses`, but raises if all fail, since a failed read is then nobody else's fault."""
        if (losses := self.canary_losses(reads)) == reads:
            raise Outage("our own canary cannot be read, so we give no verdicts")
        return losses

    def mirror(self, update: Update) -> None:
        """Serve a copy from our own bucket, so that the miner can no longer withhold it."""
        header = update.upload.header.doc
        self.store.write(self.run.paths.mirror(header.window, header.hotkey), update.upload.encode())
