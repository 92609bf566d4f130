"""The nodes' own `GlobalModel` and `HistoryReader`, for a command that has records but no chain."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from loguru import logger

from neurons.consensus.global_model import GlobalModel
from neurons.consensus.history import HistoryReader
from neurons.consensus.peers import Update
from neurons.consensus.stalls import Stalled
from neurons.protocol.certificates import FinalStep
from neurons.protocol.progress import Cause
from neurons.protocol.run import Run
from neurons.protocol.steps import Head, OuterStep
from neurons.records.verifier import Mismatch
from neurons.storage import Store
from neurons.storage.fetch import NotFound
from neurons.training.master_params import MasterParams
from neurons.training.model import Params

BLOCK_TIME_S = 12.0  # It only scales timeouts, which an offline store lengthens anyway.
NOT_FROM_FIRST = "its model does not come from the run's first"


class OfflineHistory(HistoryReader):
    """The first address is that of the validator whose records are read."""

    def __init__(self, run: Run, store: Store, addresses: Sequence[str]) -> None:
        # As our own, they are read one at a time, so only one part of a checkpoint is in memory.
        super().__init__(run, store, own_addresses=addresses)
        self.dead_ends: dict[str, str] = {}  # steps that a walk back need not go past, and why

    def holders(self, key: str) -> Iterator[str]:
        """The addresses that have this object. Each is asked only when the next one is wanted."""
        for address in self.sources:
            if self.store.read(address, key, limit=1, timeout_s=self.timeout_s) is not None:
                yield address

    def has(self, key: str) -> bool:
        return any(self.holders(key))

    def checkpoint_finder(self) -> Callable[[str], list[str]]:
        """It looks for the index itself, since a copied folder may have checkpoints that no catalog lists."""
        return lambda model: list(self.holders(self.run.paths.checkpoint_index(model)))

    def ancestors(self, digest: str) -> Iterator[OuterStep]:
        """Raises Mismatch for steps that no voter would have accepted, since no vote vouches for these."""
        child = None
        while digest != self.run.id:
            if digest in self.dead_ends:
                raise NotFound(self.dead_ends[digest])
            step = self.step(digest)
            if child and step.window >= child.window:
                raise Mismatch(child.window, f"its step follows one of window {step.window}")
            if step.parent == self.run.id and step.model != self.run.manifest.first_model:
                raise Mismatch(step.window, NOT_FROM_FIRST)
            yield step
            child = step
            digest = step.parent


class OfflineModel(GlobalModel):
    """It keeps no second copy of the parameters, so after a damaged checkpoint it may hold no model.

    Its methods raise NotFound if what they need is gone, and Mismatch if the history is false.
    """

    def __init__(self, params: Params, history: OfflineHistory) -> None:
        super().__init__(MasterParams(params), history, BLOCK_TIME_S, keeps_backup=False)

    @property
    def hash(self) -> str | None:
        return self.position.model if self.position else None

    def reach_start_of(self, step: OuterStep, updates: Iterable[Update] = ()) -> None:
        """Hold the model that this step starts from. `updates` need not be downloaded again."""
        if step.parent == self.run.id and step.model != self.run.manifest.first_model:
            raise Mismatch(step.window, NOT_FROM_FIRST)
        if self.hash != step.model:
            reached = self._sync(Head.before(step), step.window, updates)
            if reached.window >= step.window:
                raise Mismatch(step.window, f"its step follows one of window {reached.window}")
            if reached.model != step.model:
                raise Mismatch(step.window, "the model that it names is not the one that the steps give")
        self.position = Head.before(step)

    def reach_result_of(self, step: OuterStep, model: str | None) -> None:
        """Hold the model after this step. `model` is its hash, if anything names that yet."""
        if self.hash == step.model:
            self.position = Head.before(step)
        goal: FinalStep | Head = FinalStep(step=step.digest, applied=step.applied_after, window=step.window)
        if model:
            goal = Head(step=step.digest, applied=step.applied_after, window=step.window, model=model)
        reached = self._sync(goal, step.window)
        if model and reached.model != model:
            raise Mismatch(step.window, "its step does not give the model that the validator names next")

    def load(self, model: str, applied: int) -> None:
        """Hold a model to which no known step leads. Only its own checkpoint can give it."""
        head = Head(step="", applied=applied, model=model, window=applied - 1)
        with _quiet():
            if not self._load(head, self.history.checkpoint_finder()(model)):
                raise NotFound("no checkpoint of it is here, and no step that leads to it")

    def _sync(self, goal: FinalStep | Head, window: int, updates: Iterable[Update] = ()) -> Head:
        try:
            with _quiet():
                return self.sync_to(goal, updates)
        except Stalled as stall:
            if stall.cause is Cause.FORKED:
                raise Mismatch(window, str(stall)) from stall
            raise NotFound(str(stall)) from stall


@contextmanager
def _quiet() -> Iterator[None]:
    """A node logs each step and checkpoint, but a command prints only its result."""
    logger.disable(GlobalModel.__module__)
    try:
        yield
    finally:
        logger.enable(GlobalModel.__module__)
