"""One audit, from the record that drew it to its result. A validator and `replay --recompute` share this."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import sparseloco
from gauntlet.audit import AuditRules
from gauntlet.evidence import Audit, Entry, Errors, Outcome, printable
from gauntlet.fast_checks import work_fault
from neurons.checkpoint.checkpoint_files import timeout_s
from neurons.common.errors import FormatError
from neurons.common.scratch import Scratch
from neurons.consensus.peers import PeerClient, Update
from neurons.protocol.assignment import Assignment
from neurons.protocol.documents import sha256
from neurons.protocol.lr_schedule import window_rates
from neurons.protocol.records import Record
from neurons.protocol.run import Run
from neurons.protocol.states import StateIndex
from neurons.protocol.steps import Head
from neurons.protocol.uploads import Header
from neurons.storage import Store
from neurons.storage.fetch import NotFound, fetch
from neurons.training.dataset import Dataset
from neurons.training.model import Params
from neurons.training.repeat import ClaimedWindow, ReadPart, repeat
from neurons.training.trainer import Trainer


class Invalid(Exception):
    """The committed bytes were served, and are not those of a window's work."""


@dataclass(frozen=True, kw_only=True)
class DrawnWindow:
    """What the validator's own record says about an audited window."""

    run: Run  # under that window's revision
    entry: Entry
    number: int
    head: Head  # from which it was trained
    assignment: Assignment

    @classmethod
    def of(cls, run: Run, record: Record, entry: Entry) -> Self:
        step = record.proposed
        run = run.under(step.revision)
        return cls(
            run=run,
            entry=entry,
            number=record.window,
            head=Head.before(step),
            assignment=Assignment(run.manifest, record.data_seed, step.applied, step.allotment),
        )

    def result(
        self, outcome: Outcome, reason: str = "", work: float = 0.0, errors: Errors | None = None
    ) -> Audit:
        return Audit(
            hotkey=self.entry.hotkey,
            window=self.number,
            outcome=outcome,
            reason=printable(reason),
            work=work,
            errors=errors,
        )


class Download:
    """A drawn window's update and states. After a NotFound, `fetch_next` goes on where it stopped."""

    def __init__(
        self,
        window: DrawnWindow,
        peer_client: PeerClient,
        part_sizes: Sequence[int],
        files: Scratch,
        group: str,
    ) -> None:
        """The parts go into that group of `files`."""
        self.window = window
        self.peer_client = peer_client.under(window.run)
        self.part_sizes = part_sizes
        self.files = files
        self.group = group
        self.update: Update | None = None
        self.indexes: dict[str, StateIndex] = {}  # by digest
        self._parts: set[str] = set()  # the digests of those that we hold

    def fetch_next(self, addresses: Sequence[str]) -> bool:
        """Fetch one object. Returns False if none was left. Raises NotFound or Invalid."""
        if self.update is None:
            self.update = self._fetch_update(addresses)
            return True
        header, paths = self.update.upload.header.doc, self.window.run.paths
        states = [state for state in (header.end, header.start) if state]
        for state in states:
            if state not in self.indexes:
                data = self._fetch(addresses, paths.state_index(state), state, StateIndex.MAX_BYTES)
                self.indexes[state] = self._index(data, header if state == header.end else None)
                return True
        for state in states:
            for number, digest in enumerate(self.indexes[state].parts):
                if digest not in self._parts:
                    size = self.part_sizes[number]
                    self.files.write(
                        self.group,
                        digest,
                        self._fetch(addresses, paths.state_part(state, number), digest, size),
                    )
                    self._parts.add(digest)
                    return True
        return False

    def parts(self, state: str) -> ReadPart:
        return partial(self._read_part, state)

    def archive(self, store: Store) -> None:
        """Copy all of it into our own bucket, so that `replay --recompute` can repeat the audit."""
        assert self.update
        paths = self.window.run.paths
        store.write(paths.mirror(self.window.number, self.window.entry.hotkey), self.update.upload.encode())
        for state, index in self.indexes.items():
            for number in range(len(index.parts)):
                store.write(paths.state_part(state, number), self._read_part(state, number))
            store.write(paths.state_index(state), index.encode())

    def _read_part(self, state: str, number: int) -> bytes:
        digest = self.indexes[state].parts[number]
        data = self.files.read(self.group, digest)
        if data is None or sha256(data) != digest:
            self._parts.discard(digest)
            raise NotFound("our disk has lost a part of a miner's state")
        return data

    def _fetch_update(self, addresses: Sequence[str]) -> Update:
        window, entry = self.window, self.window.entry
        manifest, paths = window.run.manifest, window.run.paths
        keys = paths.upload(window.number), paths.mirror(window.number, entry.hotkey)
        assert entry.committed
        try:
            update = self.peer_client.update([(a, key) for a in addresses for key in keys], entry.committed)
        except sparseloco.PayloadError as error:
            raise Invalid(f"its payload is bad: {error}") from error
        header = update.upload.header.doc
        due = window.run.id, window.number, entry.hotkey, window.head.step
        if (header.run, header.window, header.hotkey, header.parent) != due:
            raise Invalid("its header is not that of this miner, window and model")
        if work_fault(header, manifest.data.max_slices, manifest.inner.batch, manifest.inner.steps):
            raise Invalid("its header claims more work than a window has, or none")
        return update

    def _index(self, data: bytes, ends: Header | None) -> StateIndex:
        try:
            index = StateIndex.decode(data)
        except FormatError as error:
            raise Invalid(str(error)) from error
        if index.encode() != data:
            raise Invalid("its state's index is not in canonical form")
        if len(index.parts) != len(self.part_sizes):
            raise Invalid("its state is not of the run's model")
        if ends and len(index.losses) != ends.steps:
            raise Invalid(f"it lists {len(index.losses)} losses for {ends.steps} inner steps")
        return index

    def _fetch(self, addresses: Sequence[str], key: str, digest: str, limit: int) -> bytes:
        def checked(data: bytes) -> bytes:
            if sha256(data) != digest:
                raise FormatError("it is not what was committed")
            return data

        places = [(address, key) for address in addresses]
        return fetch(self.peer_client.store, places, checked, limit=limit, timeout_s=timeout_s(limit))


def audit(
    download: Download,
    trainer: Trainer,
    theta: Params,
    data: Dataset,
    rules: AuditRules,
) -> Generator[None, None, Audit]:
    """Do a window again, once it is downloaded. It yields after each short piece of work."""
    window, update = download.window, download.update
    assert update
    header, manifest = update.upload.header.doc, window.run.manifest
    sequences = window.assignment.batches(window.entry.uid, header.slices, header.extra)
    claimed = ClaimedWindow(
        start=download.parts(header.start) if header.start else None,
        end=download.parts(header.end),
        losses=download.indexes[header.end].losses,
        bf16=download.indexes[header.end].bf16,
        payload=update.payload,
    )
    batches = data.batches(sequences[: header.steps])
    rates = window_rates(manifest, window.head.applied)
    try:
        errors = yield from repeat(trainer, theta, batches, rates, claimed, rules)
    except FormatError as error:
        return window.result(Outcome.FAILED, str(error))
    fault = rules.fault(errors)
    outcome = Outcome.FAILED if fault else Outcome.PASSED
    return window.result(outcome, fault or "", header.work(manifest.inner), errors)
