"""A node's copy of the shared model, and how it follows the winning steps."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate

from loguru import logger

import sparseloco
from gauntlet import draws
from neurons.bearing import Bearing, Unreachable
from neurons.errors import Outage
from neurons.exchange import Exchange, Update
from neurons.protocol.steps import Ballot, Contribution, Step
from neurons.run import Run
from neurons.stopwatch import Stopwatch
from neurons.storage import StoreError
from neurons.storage.fetch import NotFound
from neurons.training.model import Params
from neurons.training.weights import Weights

Way = list[tuple[str, Step]]  # steps with their digests, latest first


@dataclass(frozen=True, kw_only=True)
class Head:
    step: str  # the last step's digest; before the first, the run's id
    applied: int  # steps that had updates
    model: str  # the hash of the parameters
    window: int = -1  # of the last step

    def extended(self, window: int, revision: int, updates: Sequence[Contribution] = ()) -> Step:
        return Step(
            parent=self.step,
            window=window,
            revision=revision,
            model=self.model,
            applied=self.applied,
            updates=tuple(updates),
        )


class Replica:
    """`params` is the fp32 master copy. With `serves`, the steps that it applies go into its own bucket."""

    def __init__(self, exchange: Exchange, params: Params | Weights, serves: bool = False) -> None:
        self.exchange, self.weights, self.serves = exchange, Weights.of(params), serves
        self.params, self.stopwatch = self.weights.params, Stopwatch()
        self.held: dict[str, Update] = {}  # already fetched for the next step, by header digest
        self.bearing = Bearing(self.run.id)
        self.loaded: str | None = None  # the last checkpoint that the parameters came from
        self.position: Head | None = None  # of the parameters, whether or not that is the head
        self._steps: dict[str, Step] = {}  # on the way to the head, so that a second try gets further
        self._derived = False  # whether this try began from a checkpoint, and so a mismatch is not ours
        self._refuted = set[str]()

    @property
    def run(self) -> Run:
        return self.exchange.run

    @property
    def head(self) -> Head:
        if self.position is None:
            raise Outage("the model is not loaded yet")
        return self.position

    @property
    def arrived(self) -> bool:
        return self.position is not None and self.position.step == self.bearing.step

    def aim(self, window: int, step: str) -> None:
        """Learn that this step was the head after that window. It stays the goal until it is reached."""
        self.bearing.aim(window, step)

    def follow(self, ballot: Ballot, window: int) -> None:
        """Reach the latest step that won before `window`. Raises Unreachable, or an Outage of our own."""
        known = self.bearing.step
        if (goal := self.bearing.take(ballot, window, self.exchange)) != known:
            self._steps.clear()
        self.reach(goal, ballot, window)
        self.held.clear()

    def reach(self, digest: str, ballot: Ballot, window: int) -> None:
        """Walk back from this step to a model that we hold or can load, then forward one step at a time."""
        # Others follow a validator, so damage to its parameters must not reach its next proposal.
        with self.stopwatch("apply"):
            if self.serves and self.position and self.weights.hash() != self.position.model:
                logger.error("The parameters have changed since the last step; loading them again")
                self.position = None
        if self.position and self.position.step == digest:
            return
        addresses, own = ballot.addresses, [self.exchange.store.address] * self.serves
        sources = list(dict.fromkeys([*(addresses[hotkey] for hotkey in ballot.line(window)), *own]))
        try:
            with self.stopwatch("download"):
                for each, step in reversed(self._way_to(digest, window, sources)):
                    self._apply(each, step, sources)
        except NotFound as error:
            raise Unreachable(str(error)) from error
        self._steps.clear()
        self._refuted.clear()

    def sync_values(self, hotkey: str) -> tuple[float, ...]:
        """The parameters at places that are drawn anew for each hotkey and step."""
        names = list(shapes := self.weights.layout.shapes)
        firsts = [0, *accumulate(map(math.prod, shapes.values()))]
        turns = range(self.run.manifest.agreement.sync_values)
        places = [draws.number(self.head.step, "sync", hotkey, turn) % firsts[-1] for turn in turns]
        tensors = [bisect_right(firsts, place) - 1 for place in places]
        indices = [place - firsts[tensor] for place, tensor in zip(places, tensors, strict=True)]
        return tuple(self.weights.values([names[tensor] for tensor in tensors], indices))

    def _way_to(self, digest: str, window: int, sources: Sequence[str]) -> Way:
        """Afterwards the parameters are those that the earliest step of the way starts from."""
        way, tried, self._derived = Way(), set[str](), False

        def loads(step: Step) -> bool:
            if step.model in tried:
                return False
            tried.add(step.model)
            try:
                self._load(step.model, sources)
            except NotFound as error:
                logger.debug("No checkpoint after {} steps: {}", step.applied, error)
                return False
            self.position = Head(step=step.parent, applied=step.applied, model=step.model)
            return True

        while digest != self.run.id:
            try:
                step = self._step(digest, window, sources)
            except NotFound:
                # Validators prune up to a checkpoint, and not all of those are at a round number of steps.
                for length, (_, step) in enumerate(way, 1):
                    if loads(step):
                        return way[:length]
                raise
            way.append((digest, step))
            if self.position and self.position.model == step.model:
                # The model alone is not enough: a joiner could not follow a history that has a gap.
                if self.position.step == step.parent:
                    return way
            elif step.applied % self.run.manifest.agreement.checkpoint_steps == 0 and loads(step):
                return way
            if digest in self._refuted:  # or each try would load a checkpoint, and find the same
                raise Unreachable(f"step {digest[:8]} starts from a model that its history does not give")
            digest, window = step.parent, step.window
        self._load(self.run.manifest.first_model, sources)
        self.position = Head(step=self.run.id, applied=0, model=self.run.manifest.first_model)
        return way

    def _step(self, digest: str, before: int, sources: Sequence[str]) -> Step:
        if digest not in self._steps:
            self._steps[digest] = self.exchange.step([*sources, *sources], digest)
        if (step := self._steps[digest]).window >= before:
            raise Unreachable(
                f"step {digest[:8]} names window {step.window}, but came before window {before}"
            )
        return step

    def _load(self, model: str, sources: Sequence[str]) -> None:
        store, keys, faults = self.exchange.store, self.run.keys, []

        def offers(address: str) -> bool:
            for _ in range(2):
                with suppress(StoreError):
                    key, timeout_s = keys.checkpoint_index(model), self.exchange.short_timeout_s
                    return store.read(address, key, limit=1, timeout_s=timeout_s) is not None
            return False

        # Asked side by side, so that a crowd of dead buckets costs no more than one.
        holders = [a for a, yes in zip(sources, store.map(offers, sources), strict=True) if yes]
        for address in [self.run.address] * (model == self.run.manifest.first_model) + holders:
            try:
                self.weights.load(store, address, keys, model, precious=self.position is not None)
            except NotFound as error:
                faults.append(str(error))
            else:
                self.loaded, self._derived = model, True
                logger.info("Loaded checkpoint {}", model[:8])
                return
        raise NotFound("; ".join([f"no bucket has a whole checkpoint {model[:8]}", *faults[:1]]))

    def _apply(self, digest: str, step: Step, sources: Sequence[str]) -> None:
        if step.model != self.head.model:
            if self._derived:
                self._refuted.add(digest)
            raise Unreachable(
                f"step {digest[:8]} starts from model {step.model[:8]}, which its history does not give"
            )
        if step.revision >= len(self.run.terms.revisions):
            raise Unreachable(f"amendment {step.revision} is not in the owner's bucket")
        exchange, outer = self.exchange.under(self.run.under(step.revision)), self.run.manifest.outer
        self.held = {part.header: self.held[part.header] for part in step.updates if part.header in self.held}
        updates = exchange.store.map(lambda part: self._update(exchange, step, part, sources), step.updates)
        if self.serves:  # first, so that a write that fails is tried again
            exchange.store.write(self.run.keys.step(digest), step.encode())
        with self.stopwatch("apply"):
            self.weights.apply([update.payload for update in updates], outer.lr, outer.clip, outer.mean)
            applied, model = step.applied + bool(updates), self.weights.hash()
        self.position = Head(step=digest, applied=applied, model=model, window=step.window)
        logger.info(
            "Applied the step of window {} (updates: {}); the model is {}",
            step.window,
            len(updates),
            model[:8],
        )

    def _update(self, exchange: Exchange, step: Step, part: Contribution, sources: Sequence[str]) -> Update:
        update = self.held.get(part.header)
        if update is None:
            key = self.run.keys.mirror(step.window, part.hotkey)
            try:
                update = exchange.update([(address, key) for address in sources] * 2, part.header)
            except sparseloco.PayloadError as error:
                raise Unreachable(f"the step of window {step.window} holds a bad update: {error}") from error
        header = update.upload.header.doc
        # Else its mirror would land on that of another update.
        if (header.window, header.hotkey) != (step.window, part.hotkey):
            raise Unreachable(f"the step of window {step.window} holds an update of another window or miner")
        if part.header not in self.held:
            if self.serves:  # what a validator holds, it has mirrored
                exchange.mirror(update)
            self.held[part.header] = update
        return update
