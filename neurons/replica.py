"""A node's copy of the shared model, and how it follows the winning steps."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate

from loguru import logger

import sparseloco
from gauntlet import draws
from neurons.errors import Outage
from neurons.exchange import Exchange, Update
from neurons.protocol.steps import Ballot, Contribution, Step
from neurons.run import Run
from neurons.storage.fetch import NotFound
from neurons.training import checkpoints
from neurons.training.model import Params, overwrite


@dataclass(frozen=True, kw_only=True)
class Head:
    step: str  # the last step's digest; before the first, the run's id
    applied: int  # steps that had updates
    model: str  # the hash of the parameters


class Replica:
    """`params` is the fp32 master copy. With `serves`, the steps that it applies go into its own bucket."""

    def __init__(self, exchange: Exchange, params: Params, serves: bool = False) -> None:
        self.exchange, self.params, self.serves = exchange, params, serves
        self.held: dict[str, Update] = {}  # already fetched for the next step, by header digest
        self._head: Head | None = None
        self._goal = -1, self.run.id

    @property
    def run(self) -> Run:
        return self.exchange.run

    @property
    def head(self) -> Head:
        if self._head is None:
            raise Outage("the model is not loaded yet")
        return self._head

    def aim(self, window: int, step: str) -> None:
        """Learn that this step was the head after that window. It stays the goal until it is reached."""
        if window > self._goal[0]:
            self._goal = window, step

    def follow(self, ballot: Ballot, window: int) -> None:
        """Reach the latest step that won before `window`."""
        own = [self.exchange.store.address] if self.serves else []
        sources = list(dict.fromkeys([*ballot.addresses.values(), *own]))
        goal = self._find_head(ballot, window, sources)
        # Others follow a validator, so damage to its parameters must not reach its next proposal.
        if self.serves and self._head and sparseloco.model_hash(self.params) != self._head.model:
            logger.error("The parameters have changed since the last step; loading them again")
            self._head = None
        if self._head is None or self._head.step != goal:
            self._reach(goal, window, sources)
        self.held.clear()

    def sync_values(self, hotkey: str) -> tuple[float, ...]:
        """The parameters at places that are drawn anew for each hotkey and step."""
        tensors = [self.params[name].view(-1) for name in self.exchange.layout.shapes]
        firsts = [0, *accumulate(map(len, tensors))]
        values = []
        for turn in range(self.run.manifest.agreement.sync_values):
            place = draws.number(self.head.step, "sync", hotkey, turn) % firsts[-1]
            tensor = bisect_right(firsts, place) - 1
            values.append(tensors[tensor][place - firsts[tensor]].item())
        return tuple(values)

    def _find_head(self, ballot: Ballot, window: int, sources: Sequence[str]) -> str:
        known, step = self._goal
        for number in ballot.windows(before=window):
            if number <= known or not ballot.quorate(number):
                continue
            # A split leaves the head where it was. We know where that is, unless we missed a close.
            found = ballot.winner(number) or (
                step if number == known + 1 else self._common_parent(ballot, number, sources)
            )
            if found is None:
                raise Outage(f"the vote of window {number} was split, and its steps do not show the head")
            step = found
            break
        self.aim(window - 1, step)
        return step

    def _common_parent(self, ballot: Ballot, window: int, sources: Sequence[str]) -> str | None:
        """A split vote still shows the head, to a node that missed the step that made it."""
        parents = Counter[str]()
        for digest, stake in ballot.votes(window).items():
            with suppress(NotFound):
                parents[self.exchange.step(sources, digest).parent] += stake
        return ballot.majority(window, parents)

    def _reach(self, digest: str, window: int, sources: Sequence[str]) -> None:
        """Walk back to a model that we hold or can load, then forward one step at a time."""
        if digest == self.run.id:
            self._load_first(sources)
            return
        history = []
        while True:
            step = self.exchange.step(sources, digest)
            if step.window >= window:
                raise Outage(f"step {digest[:8]} names window {step.window}, but came before window {window}")
            history.append((digest, step))
            if self._start_from(step, sources):
                break
            digest, window = step.parent, step.window
        for digest, step in reversed(history):
            self._apply(digest, step, sources)

    def _start_from(self, step: Step, sources: Sequence[str]) -> bool:
        if self._head and self._head.model == step.model:
            return True
        if step.parent == self.run.id:
            self._load_first(sources)
            return True
        if step.applied % self.run.manifest.agreement.checkpoint_steps:
            return False
        try:
            self._load(step.model, sources)
        except NotFound as error:
            logger.debug("No checkpoint after {} steps: {}", step.applied, error)
            return False
        self._head = Head(step=step.parent, applied=step.applied, model=step.model)
        return True

    def _load_first(self, sources: Sequence[str]) -> None:
        model = self.run.manifest.first_model
        self._load(model, [self.run.address, *sources])
        self._head = Head(step=self.run.id, applied=0, model=model)

    def _load(self, model: str, sources: Sequence[str]) -> None:
        faults = []
        for address in sources:
            try:
                loaded = checkpoints.load(self.exchange.store, address, self.run.keys, model, self.params)
            except NotFound as error:
                faults.append(str(error))
            else:
                overwrite(self.params, loaded)
                logger.info("Loaded checkpoint {}", model[:8])
                return
        raise NotFound("; ".join([f"no bucket has a whole checkpoint {model[:8]}", *faults[:1]]))

    def _apply(self, digest: str, step: Step, sources: Sequence[str]) -> None:
        if step.model != self.head.model:
            raise Outage(
                f"step {digest[:8]} starts from model {step.model[:8]}, which its history does not give"
            )
        exchange, outer = self.exchange.under(self.run.under(step.revision)), self.run.manifest.outer
        updates = exchange.store.map(lambda part: self._update(exchange, step, part, sources), step.updates)
        payloads = [update.payload for update in updates]
        sparseloco.apply(self.params, payloads, outer.lr, clip=outer.clip, mean=outer.mean)
        applied, model = step.applied + bool(updates), sparseloco.model_hash(self.params)
        self._head = Head(step=digest, applied=applied, model=model)
        logger.info(
            "Applied the step of window {} (updates: {}); the model is {}",
            step.window,
            len(updates),
            model[:8],
        )
        if self.serves:
            self._serve(digest, step, {p.header: u for p, u in zip(step.updates, updates, strict=True)})

    def _update(self, exchange: Exchange, step: Step, part: Contribution, sources: Sequence[str]) -> Update:
        if part.header in self.held:
            return self.held[part.header]
        key = self.run.keys.mirror(step.window, part.hotkey)
        try:
            return exchange.update([(address, key) for address in sources], part.header)
        except sparseloco.PayloadError as error:
            raise Outage(f"the step of window {step.window} holds a bad update: {error}") from error

    def _serve(self, digest: str, step: Step, updates: Mapping[str, Update]) -> None:
        for header, update in updates.items():
            if header not in self.held:  # a validator mirrors what it holds as it fetches it
                self.exchange.mirror(update)
        self.exchange.store.write(self.run.keys.step(digest), step.encode())
