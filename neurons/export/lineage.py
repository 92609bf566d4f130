"""Which model a run had after each count of applied steps, on the history that its voters have signed.

A run of protocol 1 has no voters. Its history is the one that a validator's records tell.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from neurons.common.errors import FormatError
from neurons.consensus.history import HistoryReader
from neurons.protocol.amendments import Amendments
from neurons.protocol.documents import read_signed
from neurons.protocol.pointers import Catalog, CheckpointInfo
from neurons.protocol.records import Record
from neurons.protocol.run import Run
from neurons.protocol.steps import OuterStep
from neurons.records.verifier import Mismatch
from neurons.replay.recompute.history import History
from neurons.storage.fetch import NotFound, fetch


@dataclass(frozen=True)
class Stage:
    """The model after some count of applied steps."""

    model: str | None = None  # its hash, which nothing names yet if its step has only just won
    result_of: OuterStep | None = None


class Lineage:
    def __init__(self, history: History) -> None:
        self.history, self.walk = history, history.walk
        self.stages: dict[int, Stage] = {}  # by count of applied steps
        self.losses: dict[str, float] = {}  # held out, as recorded, by the model's hash
        self.mismatch: Mismatch | None = None  # `stages` has nothing from the records after it
        self._steps: dict[str, OuterStep] = {}  # by digest
        self._proposed: dict[int, OuterStep] = {}  # the last for each count, in rising order

    @property
    def latest(self) -> int:
        return max(self.stages)

    @property
    def recorded(self) -> int:
        """How far the validator's records say that the run has come, if the owner has not gone back since."""
        last, terms = self.walk.verifier.last, self.walk.verifier.manifests
        if last is None or any(window > last.window for window in terms.rollbacks):
            return 0
        return last.proposed.applied_after if last.winner == last.proposed.digest else last.proposed.applied

    def refresh(self) -> None:
        """Take in what is new. Call it again after an Outage."""
        try:
            for record, _ in self.walk.advance():
                self._note(record)
            self.mismatch = None
        except Mismatch as mismatch:
            self.mismatch = mismatch
        self.stages = self._certified_stages() if self.walk.manifest.doc.voters else self._recorded_stages()

    def _certified_stages(self) -> dict[int, Stage]:
        holdings = self.history.holdings
        history = HistoryReader(self._amended_run(), holdings, peers=holdings.addresses)
        latest = history.as_of_progress([holdings.address]).latest_model()
        stages = {0: Stage(self.walk.manifest.doc.first_model), latest.applied: Stage(latest.model)}
        for step in self._ancestors(latest.step):
            if step.updates:
                stages[step.applied + 1] = replace(stages[step.applied + 1], result_of=step)
                stages[step.applied] = Stage(step.model)
        return stages

    def _amended_run(self) -> Run:
        """With the longest list of amendments at hand, since a removed voter would show a shorter one."""
        holdings = self.history.holdings
        runs = [Run(self.walk.manifest, holdings.address)]
        for address in holdings.addresses:
            key, limit = self.history.paths.amendments, Amendments.MAX_BYTES + 1
            if data := holdings.read(address, key, limit=limit, timeout_s=0):
                with suppress(FormatError):
                    run = replace(runs[0], amendments=read_signed(Amendments, data))
                    if run.manifests.changes:
                        runs.append(run)
        return max(runs, key=lambda run: len(run.manifests.changes))

    def _recorded_stages(self) -> dict[int, Stage]:
        won = self._won()
        stages = {0: Stage(self.walk.manifest.doc.first_model)}
        stages |= {saved.applied: Stage(saved.model) for saved in self._catalog() if self._stands(saved)}
        # The winners last, since a proposal may be from a branch that was given up.
        stages |= {step.applied: Stage(step.model) for step in (*self._proposed.values(), *won)}
        for step in won:
            if step.updates:
                stages[step.applied + 1] = replace(stages.get(step.applied + 1, Stage()), result_of=step)
        return stages

    def _note(self, record: Record) -> None:
        step = record.proposed
        while self._proposed and next(reversed(self._proposed)) >= step.applied:
            self._proposed.popitem()
        self._steps[step.digest] = self._proposed[step.applied] = step
        self.losses[step.model] = record.loss

    def _won(self) -> list[OuterStep]:
        """Oldest first. A winner that another validator proposed may not have been mirrored yet."""
        if (last := self.walk.verifier.last) is None:
            return []
        steps = list(self._ancestors(last.winner)) if last.winner else []
        return (steps or list(self._ancestors(last.proposed.parent)))[::-1]

    def _ancestors(self, digest: str) -> Iterator[OuterStep]:
        """That step and those before it, as far as they are still to be had."""
        with suppress(NotFound):
            while digest != self.walk.verifier.run:
                if digest not in self._steps:
                    self._steps[digest] = self.history.step(digest)
                yield self._steps[digest]
                digest = self._steps[digest].parent

    def _stands(self, saved: CheckpointInfo) -> bool:
        """Not if the validator has since gone back behind it."""
        last = self.walk.verifier.last
        return last is None or saved.window > last.window or saved.applied <= last.proposed.applied

    def _catalog(self) -> tuple[CheckpointInfo, ...]:
        """It may be ahead of the records. Without it, checkpoints are still found by their hashes."""
        holdings, verifier = self.history.holdings, self.walk.verifier

        def parse(data: bytes) -> tuple[CheckpointInfo, ...]:
            catalog = read_signed(Catalog, data).doc
            if (catalog.run, catalog.validator) != (verifier.run, verifier.validator):
                raise FormatError("the catalog is another's")
            return catalog.checkpoints

        places = [(address, self.history.paths.catalog) for address in holdings.addresses]
        with suppress(NotFound):
            return fetch(holdings, places, parse, limit=Catalog.MAX_BYTES + 1, timeout_s=0)
        return ()
