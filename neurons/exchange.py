"""Reading what other nodes publish. Every read has a cap on its bytes and a deadline."""

from collections.abc import Iterable
from dataclasses import dataclass

import sparseloco
from neurons.errors import Outage
from neurons.protocol.documents import FormatError, Signed, sha256
from neurons.protocol.steps import Step
from neurons.protocol.uploads import PREFIX_BYTES, Header, Upload, read_header
from neurons.run import Run
from neurons.storage import Store
from neurons.storage.fetch import Place, fetch

CANARY = b"gauntlet canary\n"
LEAST_TIMEOUT_S = 1.0  # for chains with fast blocks


@dataclass(frozen=True)
class Update:
    """An upload that is the one that was sealed, and whose payload is valid."""

    upload: Upload
    payload: sparseloco.Payload


class Exchange:
    """Each method tries its places in turn, and raises NotFound if none has the right bytes."""

    def __init__(self, run: Run, store: Store, layout: sparseloco.Layout, block_time_s: float) -> None:
        self.run, self.store, self.layout, self.block_time_s = run, store, layout, block_time_s
        self.max_payload_bytes = sparseloco.max_payload_bytes(layout, run.manifest.outer.k)
        self.max_values = int(layout.capacity(run.manifest.outer.k).sum())
        # Shares of the phase, not of the time that is left: a slow validator must not shorten a miner's.
        # A header and a payload, each tried twice, fit into the phase with time to spare.
        phase_s = run.manifest.timing.propose_blocks * block_time_s
        self.short_timeout_s, self.payload_timeout_s = max(phase_s / 16, LEAST_TIMEOUT_S), phase_s / 4

    def under(self, run: Run) -> "Exchange":
        """For another revision, whose k and phases may differ."""
        return self if run is self.run else Exchange(run, self.store, self.layout, self.block_time_s)

    def header(self, places: Iterable[Place], digest: str) -> Signed[Header]:
        return fetch(
            self.store,
            places,
            lambda data: read_header(data, digest),
            limit=PREFIX_BYTES,
            timeout_s=self.short_timeout_s,
        )

    def update(self, places: Iterable[Place], digest: str) -> Update:
        """Raises PayloadError if the sealed bytes themselves are bad, which no other place can mend."""
        upload = fetch(
            self.store,
            places,
            lambda data: Upload.decode(data, digest),
            limit=PREFIX_BYTES + self.max_payload_bytes,
            timeout_s=self.payload_timeout_s,
        )
        payload, k = sparseloco.Payload(upload.payload, self.layout), self.run.manifest.outer.k
        if payload.k != k:
            raise sparseloco.PayloadError(f"made with k={payload.k}; the run's k is {k}")
        return Update(upload, payload)

    def step(self, addresses: Iterable[str], digest: str) -> Step:
        def parse(data: bytes) -> Step:
            if sha256(data) != digest:
                raise FormatError("the step is not the one that was voted for")
            return Step.decode(data)

        places = [(address, self.run.keys.step(digest)) for address in addresses]
        return fetch(self.store, places, parse, limit=Step.MAX_BYTES, timeout_s=self.short_timeout_s)

    def proposal(self, address: str, window: int) -> Step:
        place = address, self.run.keys.proposal(window)
        return fetch(
            self.store, [place], Step.decode, limit=Step.MAX_BYTES + 1, timeout_s=self.short_timeout_s
        )

    def require_reads_work(self) -> None:
        """Read our own canary as others would. Unless that works, a failed read is nobody else's fault."""
        place = self.store.address, self.run.keys.canary
        if self.store.read(*place, limit=len(CANARY), timeout_s=self.short_timeout_s) != CANARY:
            raise Outage("our own canary cannot be read, so we give no verdicts")

    def mirror(self, update: Update) -> None:
        """Serve a copy from our own bucket, so that the miner can no longer withhold it."""
        header = update.upload.header.doc
        self.store.write(self.run.keys.mirror(header.window, header.hotkey), update.upload.encode())
