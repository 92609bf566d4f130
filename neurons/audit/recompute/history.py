"""One model, taken along a run's steps from the nearest checkpoint."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

import sparseloco
from neurons.audit.ledger import Mismatch
from neurons.audit.recompute.holdings import Holdings
from neurons.audit.sources import Walk
from neurons.exchange import Exchange, Update
from neurons.protocol.amendments import Amendments
from neurons.protocol.documents import Signed
from neurons.protocol.keys import Keys
from neurons.protocol.steps import Step
from neurons.run import Run
from neurons.storage.fetch import NotFound
from neurons.training import checkpoints
from neurons.training.model import Params, shapes

BLOCK_TIME_S = 12.0


class History:
    """Its methods raise NotFound if what they need is gone."""

    def __init__(self, walk: Walk, holdings: Holdings, params: Params) -> None:
        self.walk, self.holdings, self.params = walk, holdings, params
        self.keys, self.layout = Keys.of(walk.manifest), sparseloco.Layout.of(params)
        self._model: str | None = None  # the hash of `params`
        self._lost: tuple[str, str] | None = None  # the last model that could not be reached, and why
        self.damaged: dict[str, str] = {}  # what was wrong with a copy of a checkpoint, by its model's hash
        self._exchanges: dict[int, Exchange] = {}
        self._window, self._updates = -1, dict[str, Update]()  # its updates, by header digest

    @property
    def model(self) -> str | None:
        return self._model

    def exchange(self, revision: int) -> Exchange:
        """Its run knows no later amendment, as a validator that made a record under this one may not have."""
        if revision not in self._exchanges:
            ledger = self.walk.ledger
            if revision > len(ledger.terms.changes):
                raise NotFound(f"amendment {revision} is not beside the records")
            changes = ledger.terms.changes[:revision]
            known = Signed(Amendments(run=ledger.run, owner=ledger.manifest.owner, changes=changes), "", b"")
            run = Run(self.walk.manifest, self.holdings.address, known, revision)
            self._exchanges[revision] = Exchange(run, self.holdings, self.layout, BLOCK_TIME_S)
        return self._exchanges[revision]

    def step(self, digest: str) -> Step:
        return self.exchange(0).step(self.holdings.addresses, digest)

    def updates(self, step: Step, sealed: Sequence[tuple[str, str]]) -> list[Update]:
        """Those of the step's window, by hotkey and header. Raises Mismatch if one is no valid update."""
        if step.window != self._window:
            self._window, self._updates = step.window, {}
        exchange = self.exchange(step.revision)

        def fetch(part: tuple[str, str]) -> Update:
            hotkey, header = part
            if header not in self._updates:
                key = self.keys.mirror(step.window, hotkey)
                try:
                    places = [(address, key) for address in self.holdings.addresses]
                    self._updates[header] = exchange.update(places, header)
                except sparseloco.PayloadError as error:
                    reason = f"the update of {hotkey} was taken as valid, but is not: {error}"
                    raise Mismatch(step.window, reason, hotkey) from error
            return self._updates[header]

        return self.holdings.map(fetch, sealed)

    def gathered(self, step: Step) -> list[sparseloco.Payload]:
        return [u.payload for u in self.updates(step, [(part.hotkey, part.header) for part in step.updates])]

    def step_to(self, goal: Step) -> None:
        """Reach its model if that takes one step, which costs far less than a checkpoint."""
        with suppress(NotFound):
            if self._model not in (None, goal.model) and (parent := self._parent(goal)).model == self._model:
                self._apply(parent, goal)

    def reach(self, goal: Step) -> None:
        """Hold the model that this step starts from."""
        try:
            for step, following in pairwise(self._way_to(goal)):
                self._apply(step, following)
        except NotFound as error:
            self._lost = goal.model, str(error)
            raise

    def _way_to(self, goal: Step) -> list[Step]:
        """Go back to a model that we hold or can load. The steps from there on."""
        way = [goal]
        while (step := way[-1]).model != self._model and not self.load(step.model):
            if self._lost and self._lost[0] == step.model:  # else each gone window would walk the whole run
                raise NotFound(self._lost[1])
            if step.parent == self.walk.ledger.run and step.model != self.walk.manifest.doc.first_model:
                raise Mismatch(goal.window, "its model does not come from the run's first")
            way.append(self._parent(step))
        return way[::-1]

    def _parent(self, step: Step) -> Step:
        if step.parent == self.walk.ledger.run:
            raise NotFound(f"no whole checkpoint of the first model, {step.model[:8]}, or of a later one")
        if (parent := self.step(step.parent)).window >= step.window:
            raise Mismatch(step.window, f"its step follows one of window {parent.window}")
        return parent

    def load(self, model: str) -> bool:
        """From the first whole copy of its checkpoint. A damaged one may leave us holding no model."""
        for address in self.holdings.addresses:
            if self.holdings.has(address, self.keys.checkpoint_index(model)):
                try:
                    self._load(address, model)
                    return True
                except NotFound as error:
                    self.damaged[model] = str(error)
        return False

    def take(self, step: Step) -> None:
        """Apply a step to the model that it starts from, which we must hold."""
        outer, payloads = self.walk.manifest.doc.outer, self.gathered(step)
        self._model = None
        sparseloco.apply(self.params, payloads, outer.lr, clip=outer.clip, mean=outer.mean)
        self._model = sparseloco.model_hash(self.params)

    def forget_gaps(self) -> None:
        """In a live run, what was not there may have come since."""
        self._lost = None

    def _load(self, address: str, model: str) -> None:
        """Part by part, so that there is never a second model in memory."""
        for part in checkpoints.parts(self.holdings, address, self.keys, model, shapes(self.params)):
            self._model = None
            while part:
                name, tensor = part.popitem()
                self.params[name].copy_(tensor)
        if sparseloco.model_hash(self.params) != model:
            raise NotFound(f"checkpoint {model[:8]} holds another model than its name says")
        self._model = model

    def _apply(self, step: Step, following: Step) -> None:
        self.take(step)
        if self._model != following.model:
            raise Mismatch(following.window, "the model that it names is not the one that the steps give")
