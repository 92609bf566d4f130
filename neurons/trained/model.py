"""One model in memory, which can be moved to any step of its run that the buckets still lead to."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from neurons.audit.ledger import Mismatch
from neurons.audit.recompute import holdings
from neurons.audit.recompute.history import History
from neurons.audit.spans import Ranges
from neurons.errors import Outage, UserError
from neurons.protocol.documents import FormatError, sha256
from neurons.protocol.steps import Step
from neurons.report.choice import Wanted, choose
from neurons.storage.fetch import NotFound, fetch
from neurons.trained.lineage import Lineage, Stage
from neurons.training import model
from neurons.training.devices import Compute
from neurons.training.shards import Dataset

TOKENIZER_BYTES = 256 * 2**20
DATA_FROM = "with --data-from DIR or --data-from ADDRESS"


class Gone(UserError):
    """A step that the run never had, or whose checkpoints and updates are not here."""


@dataclass(frozen=True, repr=False)  # a bucket's address may hold a key
class Whence:
    records: Wanted
    data_from: Sequence[str] = ()


class Trained:
    """Making one, and its methods, raise a UserError, an Outage or a Mismatch."""

    def __init__(self, whence: Whence, device: str = "cpu") -> None:
        self.compute = Compute.choose(device, "fp32", trains=False)
        self.walk = walk = choose(whence.records).walk
        self.run, self.manifest = walk.ledger.run, walk.manifest.doc
        self.holdings = holdings.locate(walk.source, self.run, whence.data_from, whence.records.local_buckets)
        self.network = model.build(self.manifest.model, self.compute.device).eval()
        self.history = History(walk, self.holdings, model.parameters(self.network))
        self.lineage = Lineage(self.history)
        self.step = 0  # of `network`, once `reach` has been called

    @property
    def hash(self) -> str:
        assert self.history.model, "no step has been reached"
        return self.history.model

    @property
    def recorded_loss(self) -> float | None:
        """A record has the loss of the model that its window started from, so the newest model has none."""
        return self.lineage.losses.get(self.hash)

    @cached_property
    def tokenizer_json(self) -> bytes:
        def parse(data: bytes) -> bytes:
            if sha256(data) != self.manifest.data.tokenizer:
                raise FormatError("the tokenizer is not the one that the manifest names")
            return data

        key = self.history.keys.tokenizer
        places = [(address, key) for address in self._holders(key, "tokenizer")]
        return fetch(self.holdings, places, parse, limit=TOKENIZER_BYTES, timeout_s=0)

    @cached_property
    def held_out(self) -> Tensor:
        keys, spec = self.history.keys, self.manifest.data
        *others, last = self._holders(keys.shard(spec.held_out.digest), "held-out data")
        for address in others:
            try:
                return Dataset(spec, self.holdings, address, keys).held_out()
            except NotFound:
                continue
        return Dataset(spec, self.holdings, last, keys).held_out()

    def reach(self, step: int | None = None) -> None:
        """Hold the model after this many applied steps, or else the latest. Refresh the lineage first."""
        lineage = self.lineage
        if lineage.mismatch and step not in lineage.stages:
            raise Outage(f"the records do not hold up: {lineage.mismatch}. {self._choices()}")
        step = lineage.latest if step is None else step
        if step > lineage.latest:
            raise Gone(f"the run has no step {step}: its latest is {lineage.latest}. {self._choices()}")
        try:
            self._hold(lineage.stages.get(step, Stage()))
        except NotFound as error:
            raise self._failure(step, error) from error
        self.step = step

    def reachable(self, trusting: bool = False) -> list[int]:
        """By what is there, without loading it. Unless `trusting`, not through what has proved damaged."""
        found = list[int]()
        for count, stage in sorted(self.lineage.stages.items()):
            follows = found[-1:] == [count - 1] and stage.result_of is not None
            if (follows and self._has_updates(stage.result_of)) or self._has_checkpoint(stage, trusting):
                found.append(count)
        return found

    def _hold(self, stage: Stage) -> None:
        history, step = self.history, stage.result_of
        history.forget_losses()
        if stage.model and stage.model == history.model:
            return
        # One step costs far less than a checkpoint.
        if not (step and step.model == history.model and self._has_updates(step)):
            if stage.model and history.load(stage.model):
                return
            if step is None:
                raise NotFound("no checkpoint of it is here, and no step that leads to it")
            history.reach(step)
        history.take(step)
        if stage.model not in (None, history.model):
            raise Mismatch(step.window, "its step does not give the model that the validator names next")

    def _failure(self, step: int, error: NotFound) -> Exception:
        if step in self.reachable(trusting=True):
            cause = next(iter(self.history.damaged.values()), error)
            return Outage(f"step {step} cannot be reached: {cause}. {self._choices(but=step)}")
        return Gone(
            f"step {step} cannot be reached: the checkpoints and updates that lead to it were pruned, or are "
            f"in another bucket, which you can name {DATA_FROM}. {self._choices()}"
        )

    def _choices(self, but: int | None = None) -> str:
        steps = Ranges()
        for step in self.reachable():
            if step != but:
                steps.add(step)
        return f"Steps that can be reached: {steps.listed() or 'none'}"

    def _has_checkpoint(self, stage: Stage, trusting: bool) -> bool:
        if stage.model is None or (stage.model in self.history.damaged and not trusting):
            return False
        return self.holdings.holder_of(self.history.keys.checkpoint_index(stage.model)) is not None

    def _has_updates(self, step: Step | None) -> bool:
        """A window's updates are pruned together, so the first speaks for all."""
        assert step
        return (
            self.holdings.holder_of(self.history.keys.mirror(step.window, step.updates[0].hotkey)) is not None
        )

    def _holders(self, key: str, what: str) -> list[str]:
        if not (found := [address for address in self.holdings.addresses if self.holdings.has(address, key)]):
            raise UserError(
                f"the run's {what} is not at {self.walk.source.name} or beside it; "
                f"name the owner's bucket {DATA_FROM}"
            )
        return found
