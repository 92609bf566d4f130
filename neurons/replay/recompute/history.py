"""One model, taken along a run's steps from the nearest checkpoint."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

import sparseloco
from neurons.checkpoint import checkpoint_files
from neurons.consensus.peers import PeerClient, Update
from neurons.protocol.amendments import Amendments
from neurons.protocol.documents import Signed
from neurons.protocol.paths import RunPaths
from neurons.protocol.run import Run
from neurons.protocol.steps import OuterStep
from neurons.records.sources import Walk
from neurons.records.verifier import Mismatch
from neurons.replay.recompute.holdings import Holdings
from neurons.storage.fetch import NotFound
from neurons.training.master_params import MasterParams
from neurons.training.model import Params

BLOCK_TIME_S = 12.0


class History:
    """Its methods raise NotFound if what they need is gone."""

    def __init__(self, walk: Walk, holdings: Holdings, params: Params) -> None:
        self.walk, self.holdings, self.params = walk, holdings, params
        self.paths, self.layout = RunPaths.of(walk.manifest), sparseloco.Layout.of(params)
        self._model: str | None = None  # the hash of `params`
        self._lost: tuple[str, str] | None = None  # the last model that could not be reached, and why
        self.damaged: dict[str, str] = {}  # what was wrong with a copy of a checkpoint, by its model's hash
        self._peer_clients: dict[int, PeerClient] = {}
        self._window, self._updates = -1, dict[str, Update]()  # its updates, by header digest

    @property
    def model(self) -> str | None:
        return self._model

    def peer_client(self, revision: int) -> PeerClient:
        """Its run knows no later amendment, as a validator that made a record under this one may not have."""
        if revision not in self._peer_clients:
            verifier = self.walk.verifier
            if revision > len(verifier.manifests.changes):
                raise NotFound(f"amendment {revision} is not beside the records")
            changes = verifier.manifests.changes[:revision]
            known = Signed(
                Amendments(run=verifier.run, owner=verifier.manifest.owner, changes=changes), "", b""
            )
            run = Run(self.walk.manifest, self.holdings.address, known, revision)
            self._peer_clients[revision] = PeerClient(run, self.holdings, self.layout, BLOCK_TIME_S)
        return self._peer_clients[revision]

    def step(self, digest: str) -> OuterStep:
        return self.peer_client(0).step(self.holdings.addresses, digest)

    def updates(self, step: OuterStep, committed: Sequence[tuple[str, str]]) -> list[Update]:
        """Those of the step's window, by hotkey and header. Raises Mismatch if one is no valid update."""
        if step.window != self._window:
            self._window, self._updates = step.window, {}
        peer_client = self.peer_client(step.revision)

        def fetch(part: tuple[str, str]) -> Update:
            hotkey, header = part
            if header not in self._updates:
                key = self.paths.mirror(step.window, hotkey)
                try:
                    places = [(address, key) for address in self.holdings.addresses]
                    self._updates[header] = peer_client.update(places, header)
                except sparseloco.PayloadError as error:
                    reason = f"the update of {hotkey} was taken as valid, but is not: {error}"
                    raise Mismatch(step.window, reason, hotkey) from error
            return self._updates[header]

        return self.holdings.map(fetch, committed)

    def gathered(self, step: OuterStep) -> list[sparseloco.Payload]:
        return [u.payload for u in self.updates(step, [(part.hotkey, part.header) for part in step.updates])]

    def step_to(self, goal: OuterStep) -> None:
        """Reach its model if that takes one step, which costs far less than a checkpoint."""
        with suppress(NotFound):
            if self._model not in (None, goal.model) and (parent := self._parent(goal)).model == self._model:
                self._apply(parent, goal)

    def reach(self, goal: OuterStep) -> None:
        """Hold the model that this step starts from."""
        try:
            for step, following in pairwise(self._way_to(goal)):
                self._apply(step, following)
        except NotFound as error:
            self._lost = goal.model, str(error)
            raise

    def _way_to(self, goal: OuterStep) -> list[OuterStep]:
        """Go back to a model that we hold or can load. The steps from there on."""
        way = [goal]
        while (step := way[-1]).model != self._model and not self.load(step.model):
            if self._lost and self._lost[0] == step.model:  # else each gone window would walk the whole run
                raise NotFound(self._lost[1])
            if step.parent == self.walk.verifier.run and step.model != self.walk.manifest.doc.first_model:
                raise Mismatch(goal.window, "its model does not come from the run's first")
            way.append(self._parent(step))
        return way[::-1]

    def _parent(self, step: OuterStep) -> OuterStep:
        if step.parent == self.walk.verifier.run:
            raise NotFound(f"no whole checkpoint of the first model, {step.model[:8]}, or of a later one")
        if (parent := self.step(step.parent)).window >= step.window:
            raise Mismatch(step.window, f"its step follows one of window {parent.window}")
        return parent

    def load(self, model: str) -> bool:
        """From the first whole copy of its checkpoint. A damaged one may leave us holding no model."""
        for address in self.holdings.addresses:
            if self.holdings.has(address, self.paths.checkpoint_index(model)):
                try:
                    self._load(address, model)
                    return True
                except NotFound as error:
                    self.damaged[model] = str(error)
        return False

    def take(self, step: OuterStep) -> None:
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
        self._model = None
        source = checkpoint_files.Source(self.holdings, address)
        checkpoint_files.load(source, self.paths, model, MasterParams(self.params))
        self._model = model

    def _apply(self, step: OuterStep, following: OuterStep) -> None:
        self.take(step)
        if self._model != following.model:
            raise Mismatch(following.window, "the model that it names is not the one that the steps give")
