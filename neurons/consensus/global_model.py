"""A node's copy of the shared model, and how it follows the final steps."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice

from loguru import logger

import sparseloco
from gauntlet import draws
from neurons.common.errors import Outage
from neurons.common.stopwatch import Stopwatch
from neurons.consensus.history import HistoryReader
from neurons.consensus.peers import PeerClient, Update
from neurons.consensus.stalls import Stalled
from neurons.protocol.certificates import Final
from neurons.protocol.progress import Cause
from neurons.protocol.run import Run
from neurons.protocol.steps import Contribution, OuterStep
from neurons.storage.fetch import NotFound
from neurons.training.master_params import MasterParams


@dataclass(frozen=True, kw_only=True)
class Head:
    step: str  # the last step's digest; before the first, the run's id
    applied: int  # steps that had updates
    model: str  # the hash of the parameters
    window: int  # later steps are of later windows

    def extended(self, window: int, revision: int, updates: Sequence[Contribution] = ()) -> OuterStep:
        return OuterStep(
            parent=self.step,
            window=window,
            revision=revision,
            model=self.model,
            applied=self.applied,
            updates=tuple(updates),
        )

    def is_start_of(self, step: OuterStep) -> bool:
        return (self.step, self.model, self.applied) == (step.parent, step.model, step.applied)


class GlobalModel:
    """`params` is the fp32 master copy. With `serves`, the steps that it applies go into its own bucket."""

    def __init__(
        self, peer_client: PeerClient, history: HistoryReader, weights: MasterParams, serves: bool = False
    ) -> None:
        self.peer_client = peer_client
        self.history = history
        self.weights = weights
        self.serves = serves
        self.params = weights.params
        self.stopwatch = Stopwatch()
        self.held: dict[str, Update] = {}  # already fetched for the next step, by header digest
        self.loaded: str | None = None  # the last checkpoint that the parameters came from
        self.loads = 0  # how many it has loaded
        self.position: Head | None = None  # of the parameters, whether or not that is the head
        # Steps that started from another model than ours. One that did so twice is false, since by then we
        # have worked ours out again from a checkpoint.
        self._mismatches = Counter[OuterStep]()

    @property
    def run(self) -> Run:
        return self.peer_client.run

    @property
    def head(self) -> Head:
        if self.position is None:
            raise Outage("the model is not loaded yet")
        return self.position

    def sync_to(self, goal: Final, before_step: Callable[[], None] = lambda: None) -> None:
        """Hold the model after this step. Raises Stalled, or an Outage of our own."""
        # Others follow a validator, so damage to its parameters must not reach its next proposal.
        with self.stopwatch("apply"):
            if self.serves and self.position and self.weights.hash() != self.position.model:
                logger.error("The parameters have changed since the last step; loading them again")
                self.position = None
        for step, times in self._mismatches.items():
            if times > 1 and step.window >= self.run.manifests.last_rollback(goal.window + 1):
                raise _false_model(step)  # it is final, so the goal descends from it
        try:
            with self.stopwatch("download"):
                if not self._apply_recent_steps(goal, before_step):
                    self._apply_all(
                        self._load_nearest_checkpoint(goal.step, self._signed_head(goal)), before_step
                    )
        except NotFound as error:
            raise Stalled(Cause.UNAVAILABLE, str(error)) from error
        self.held.clear()

    def sync_values(self, hotkey: str) -> tuple[float, ...]:
        """The parameters at places that are drawn anew for each hotkey and step."""
        names = list(shapes := self.weights.layout.shapes)
        firsts = [0, *accumulate(map(math.prod, shapes.values()))]
        turns = range(self.run.manifest.agreement.sync_values)
        places = [draws.number(self.head.step, "sync", hotkey, turn) % firsts[-1] for turn in turns]
        tensors = [bisect_right(firsts, place) - 1 for place in places]
        indices = [place - firsts[tensor] for place, tensor in zip(places, tensors, strict=True)]
        return tuple(self.weights.values([names[tensor] for tensor in tensors], indices))

    def _apply_recent_steps(self, goal: Final, before_step: Callable[[], None]) -> bool:
        """A few steps cost less than a checkpoint. False if that does not get us to the goal."""
        if self.position is None or self.position.step == goal.step:
            return self.position is not None
        steps = list[OuterStep]()
        try:
            for step in islice(
                self.history.ancestors(goal.step), self.run.manifest.agreement.checkpoint_steps
            ):
                steps.append(step)
                if step.parent == self.position.step:
                    if not self.position.is_start_of(step):
                        self._work_out_again(step.parent, before_step)
                    self._apply_all(steps, before_step)
                    return True
        except NotFound as error:
            logger.debug("Looking for a checkpoint, since the steps cannot be applied: {!a}", str(error))
        return False

    def _work_out_again(self, step: str, before_step: Callable[[], None]) -> None:
        """The next step starts from another model than ours. Only the steps before can tell who is right."""
        if step != self.run.id:
            self._apply_all(self._load_nearest_checkpoint(step), before_step)

    def _load_nearest_checkpoint(self, digest: str, signed: Head | None = None) -> list[OuterStep]:
        """Walk back from that step to a model that we can have. Returns the steps since, latest first."""
        offers, steps = self.history.checkpoints(), list[OuterStep]()

        def loads(head: Head) -> bool:
            # Steps without updates share a model, so each is tried only once.
            return any(self._load(head, address) for address in offers.pop(head.model, ()))

        if signed and loads(signed):
            return steps
        for step in self.history.ancestors(digest):
            steps.append(step)
            if self.position and self.position.is_start_of(step):
                return steps
            if loads(Head(step=step.parent, applied=step.applied, model=step.model, window=step.window - 1)):
                return steps
        raise NotFound("no bucket has a whole checkpoint of the run")

    def _signed_head(self, goal: Final) -> Head | None:
        """With the hash of the model after this step, if the owner or a majority of voters has signed it."""
        signed = {self.run.id: self.run.manifest.first_model}
        signed |= {target.step: target.model for target in self.run.manifests.rollbacks.values()}
        model = signed.get(goal.step) or next(
            (result.model for result in self.history.certified() if result.final == goal), None
        )
        return Head(step=goal.step, applied=goal.applied, model=model, window=goal.window) if model else None

    def _load(self, head: Head, address: str) -> bool:
        precious = self.position is not None
        try:
            self.weights.load(self.peer_client.store, address, self.run.paths, head.model, precious)
        except NotFound as error:
            logger.debug("No whole checkpoint of step {} in one bucket: {!a}", head.applied, str(error))
            return False
        self.position, self.loaded = head, head.model
        self.loads += 1
        logger.info("Loaded checkpoint {}", head.model[:8])
        return True

    def _apply_all(self, steps: Sequence[OuterStep], before_step: Callable[[], None]) -> None:
        for step in reversed(steps):
            if not self.head.is_start_of(step):
                self._mismatches[step] += 1
                raise _false_model(step)
            before_step()
            self._apply(step)

    def _apply(self, step: OuterStep) -> None:
        if step.revision >= len(self.run.manifests.revisions):
            raise Outage(f"amendment {step.revision} is not in the owner's bucket")
        peer_client, outer = self.peer_client.under(self.run.under(step.revision)), self.run.manifest.outer
        self.held = {part.header: self.held[part.header] for part in step.updates if part.header in self.held}
        updates = peer_client.store.map(lambda part: self._update(peer_client, step, part), step.updates)
        if self.serves:  # first, so that a write that fails is tried again
            peer_client.store.write(self.run.paths.step(step.digest), step.encode())
        with self.stopwatch("apply"):
            self.weights.apply([update.payload for update in updates], outer.lr, outer.clip, outer.mean)
            model = self.weights.hash()
        self.position = Head(step=step.digest, applied=step.applied_after, model=model, window=step.window)
        logger.info(
            "Applied the step of window {} (updates: {}); the model is {}",
            step.window,
            len(updates),
            model[:8],
        )

    def _update(self, peer_client: PeerClient, step: OuterStep, part: Contribution) -> Update:
        update = self.held.get(part.header)
        if update is None:
            key = self.run.paths.mirror(step.window, part.hotkey)
            try:
                update = peer_client.update(
                    [(address, key) for address in self.history.sources] * 2, part.header
                )
            except sparseloco.PayloadError as error:
                reason = f"the step of window {step.window} holds a bad update: {error}"
                raise Stalled(Cause.FORKED, reason) from error
        header = update.upload.header.doc
        # Else its mirror would land on that of another update.
        if (header.window, header.hotkey) != (step.window, part.hotkey):
            reason = f"the step of window {step.window} holds an update of another window or miner"
            raise Stalled(Cause.FORKED, reason)
        if part.header not in self.held:
            if self.serves:  # what a validator holds, it has mirrored
                peer_client.mirror(update)
            self.held[part.header] = update
        return update


def _false_model(step: OuterStep) -> Stalled:
    reason = f"the step of window {step.window} starts from a model that its history does not give"
    return Stalled(Cause.FORKED, reason)
