"""θ, the model that all nodes agree on, and the one path to the model of any step.

That path is the nearest checkpoint, and then the outer step for each step since.
"""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import accumulate, islice

from loguru import logger

import sparseloco
from gauntlet import draws
from neurons.checkpoint import checkpoint_files
from neurons.common.background import THREADS, Background
from neurons.common.errors import Outage
from neurons.common.stopwatch import Stopwatch
from neurons.consensus.history import HistoryReader
from neurons.consensus.peers import PeerClient, Update
from neurons.consensus.stalls import Stalled
from neurons.protocol.certificates import FinalStep
from neurons.protocol.progress import Cause
from neurons.protocol.run import Run
from neurons.protocol.steps import Allotment, Contribution, Head, OuterStep
from neurons.storage.fetch import NotFound
from neurons.training.master_params import MasterParams


class GlobalModel:
    """With `mirrors`, each step that it applies also goes into our own bucket, with the step's updates.

    With `keeps_backup`, a checkpoint that fails to load leaves the parameters as they were. That takes a
    second copy of them while it loads.
    """

    def __init__(
        self,
        master: MasterParams,
        history: HistoryReader,
        block_time_s: float,
        *,
        mirrors: bool = False,
        keeps_backup: bool = True,
        background: Background = THREADS,
        stopwatch: Stopwatch | None = None,
        log_level: str = "INFO",
    ) -> None:
        self.master = master
        self.params = master.params
        self.history = history
        self.block_time_s = block_time_s
        self.mirrors = mirrors
        self.keeps_backup = keeps_backup
        self.background = background
        self.stopwatch = stopwatch or Stopwatch()
        self.log_level = log_level
        self.position: Head | None = None  # of the parameters, whether or not that is the run's head
        self.loaded: Head | None = None  # where the last checkpoint that it loaded put it
        self._last_step: OuterStep | None = None
        self._updates: dict[str, Update] = {}  # by header digest; a second try does not fetch them again
        # These steps started from another model than ours. One that did so twice is false, since by then we
        # have worked ours out again from a checkpoint.
        self._mismatches = Counter[OuterStep]()

    @property
    def run(self) -> Run:
        return self.history.run

    @property
    def head(self) -> Head:
        if self.position is None:
            raise Outage("the model is not loaded yet")
        return self.position

    def sync_to(self, goal: FinalStep | Head, updates: Iterable[Update] = ()) -> Head:
        """Hold the model after this step. Raises Stalled, or an Outage of our own.

        A `Head` also gives the model's hash, by which the goal's own checkpoint can be found.
        `updates` are those that the caller has downloaded already, and has mirrored if we mirror.
        """
        for _ in self.walk_to(goal, updates):
            pass
        return self.head

    def walk_to(self, goal: FinalStep | Head, updates: Iterable[Update] = ()) -> Iterator[Head]:
        """As `sync_to`, but it yields each model on the way before it applies the next step to it."""
        self._updates |= {update.upload.header.digest: update for update in updates}
        for step, times in self._mismatches.items():
            if times > 1 and step.window >= self.run.manifests.last_rollback(goal.window + 1):
                raise _false_model(step)  # It is final, so the goal descends from it.
        try:
            with self.stopwatch("download"):
                if not (yield from self._apply_recent_steps(goal)):
                    known = goal if isinstance(goal, Head) else self._signed(goal)
                    yield from self._apply_all(self._load_nearest_checkpoint(goal.step, known))
        except NotFound as error:
            raise Stalled(Cause.UNAVAILABLE, str(error)) from error
        self._updates.clear()

    def verify(self) -> None:
        """If the parameters were damaged in memory, have the next sync load them again."""
        with self.stopwatch("apply"):
            if self.position and self.master.hash() != self.position.model:
                logger.error("The parameters have changed since the last step; loading them again")
                self.unload()

    def unload(self) -> None:
        """Have the next sync start from a checkpoint."""
        self.position = None

    def allotment(self, window: int) -> Allotment:
        """That of a window which starts from this model. Raises Stalled."""
        manifests, digest = self.run.manifests, self.head.step
        target = manifests.rollbacks.get(manifests.last_rollback(window))
        if target and target.step == digest:
            return Allotment(first=target.allotted)
        if digest == self.run.id:
            return Allotment()
        if not (self._last_step and self._last_step.digest == digest):
            try:
                self._last_step = self.history.step(digest)
            except NotFound as error:
                raise Stalled(Cause.UNAVAILABLE, f"the head's step cannot be read: {error}") from error
        return self._last_step.allotment_in(window)

    def sync_values(self, hotkey: str) -> tuple[float, ...]:
        """For the fast check of sync: the parameters at places drawn anew for each hotkey and step."""
        shapes = self.master.layout.shapes
        names = list(shapes)
        firsts = [0, *accumulate(map(math.prod, shapes.values()))]
        turns = range(self.run.manifest.agreement.sync_values)
        places = [draws.number(self.head.step, "sync", hotkey, turn) % firsts[-1] for turn in turns]
        tensors = [bisect_right(firsts, place) - 1 for place in places]
        indices = [place - firsts[tensor] for place, tensor in zip(places, tensors, strict=True)]
        return tuple(self.master.values([names[tensor] for tensor in tensors], indices))

    def _outer_step(self, step: OuterStep) -> None:
        """θ ← θ − α·mean(q), over the step's updates."""
        run = self.run.under(step.revision)
        peer_client = PeerClient(run, self.history.store, self.master.layout, self.block_time_s)
        wanted = {part.header for part in step.updates}
        self._updates = {digest: update for digest, update in self._updates.items() if digest in wanted}
        updates = peer_client.store.map(lambda part: self._update(peer_client, step, part), step.updates)
        if self.mirrors:  # This comes first, so that a write that fails is tried again.
            peer_client.store.write(run.paths.step(step.digest), step.encode())
        outer = run.manifest.outer
        with self.stopwatch("apply"):
            self.master.apply([update.payload for update in updates], outer.lr, outer.clip, outer.mean)
            model = self.master.hash()
        self.position = Head(step=step.digest, applied=step.applied_after, model=model, window=step.window)
        self._last_step = step
        logger.log(
            self.log_level,
            "Applied the step of window {} (updates: {}); the model is {}",
            step.window,
            len(updates),
            model[:8],
        )

    def _apply_all(self, steps: Sequence[OuterStep]) -> Iterator[Head]:
        """`steps` are latest first."""
        for step in reversed(steps):
            if not self.head.is_start_of(step):
                self._mismatches[step] += 1
                raise _false_model(step)
            yield self.head
            self._outer_step(step)

    def _apply_recent_steps(self, goal: FinalStep | Head) -> Generator[Head, None, bool]:
        """A few steps cost less than a checkpoint. Returns whether they have led to the goal."""
        if self.position is None:
            return False
        if self.position.step == goal.step:
            return True
        most = self.run.manifest.agreement.checkpoint_steps
        steps: list[OuterStep] = []
        try:
            for step in islice(self.history.ancestors(goal.step), most):
                steps.append(step)
                if step.parent != self.position.step:
                    continue
                if not self.position.is_start_of(step) and step.parent != self.run.id:
                    # It starts from another model than ours. Only the steps before can tell who is right.
                    yield from self._apply_all(self._load_nearest_checkpoint(step.parent))
                yield from self._apply_all(steps)
                return True
        except NotFound as error:
            logger.debug("Looking for a checkpoint, since the steps cannot be applied: {!a}", str(error))
        return False

    def _load_nearest_checkpoint(self, digest: str, known: Head | None = None) -> list[OuterStep]:
        """Walk back from that step to a model that we hold or can load. Returns the steps since.

        `known` is the model after that step, if its hash is known.
        """
        holders = self.history.checkpoint_finder()
        tried = set[str]()

        def load(head: Head) -> bool:
            if head.model in tried:  # Steps without updates share a model.
                return False
            tried.add(head.model)
            # A kill may have left a checkpoint on our disk that no catalog lists yet.
            own_disk = self.history.own_addresses[:1] if self.mirrors else []
            return self._load(head, holders(head.model) or own_disk)

        steps: list[OuterStep] = []
        if known and load(known):
            return steps
        for step in self.history.ancestors(digest):
            steps.append(step)
            if self.position and self.position.is_start_of(step):
                return steps
            if load(Head.before(step)):
                return steps
        raise NotFound("no bucket has a whole checkpoint of the run")

    def _signed(self, goal: FinalStep) -> Head | None:
        """The model after this step, if the owner or a majority of the voters has signed its hash."""
        signed = {self.run.id: self.run.manifest.first_model}
        signed |= {target.step: target.model for target in self.run.manifests.rollbacks.values()}
        model = signed.get(goal.step) or next(
            (result.model for result in self.history.certified() if result.final == goal), None
        )
        return Head(step=goal.step, applied=goal.applied, model=model, window=goal.window) if model else None

    def _load(self, head: Head, addresses: Sequence[str]) -> bool:
        """Only a checkpoint's hash proves it, so each bucket's index is tried in turn."""
        for address in addresses:
            # Our own copy is quicker to read than any other.
            others = [] if address in self.history.own_addresses else [a for a in addresses if a != address]
            source = checkpoint_files.Source(self.history.store, address, others, self.background)
            if not self.keeps_backup:
                self.position = None
            try:
                checkpoint_files.load(
                    source, self.run.paths, head.model, self.master, self.position is not None
                )
            except NotFound as error:
                logger.debug("No whole checkpoint of step {} in one bucket: {!a}", head.applied, str(error))
                self.history.damaged[head.model] = str(error)
                continue
            self.position = self.loaded = head
            logger.log(self.log_level, "Loaded checkpoint {}", head.model[:8])
            return True
        return False

    def _update(self, peer_client: PeerClient, step: OuterStep, part: Contribution) -> Update:
        update = self._updates.get(part.header)
        if update is None:
            try:
                update = peer_client.mirrored(self.history.sources, step.window, part)
            except sparseloco.PayloadError as error:
                reason = f"the step of window {step.window} holds a bad update: {error}"
                raise Stalled(Cause.FORKED, reason) from error
        header = update.upload.header.doc
        # Otherwise its mirror would land on that of another update.
        if (header.window, header.hotkey) != (step.window, part.hotkey):
            reason = f"the step of window {step.window} holds an update of another window or miner"
            raise Stalled(Cause.FORKED, reason)
        if part.header not in self._updates:
            if self.mirrors:
                peer_client.mirror(update)
            self._updates[part.header] = update
        return update


def _false_model(step: OuterStep) -> Stalled:
    reason = f"the step of window {step.window} starts from a model that its history does not give"
    return Stalled(Cause.FORKED, reason)
