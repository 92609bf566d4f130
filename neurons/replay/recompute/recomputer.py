"""`replay --recompute`: every window of a walk, measured again on one model."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from gauntlet.evidence import Identity
from gauntlet.loss_score import MeasurementError, PastWindow
from neurons.common.errors import UserError
from neurons.protocol.paths import RunPaths
from neurons.protocol.records import Record
from neurons.records.sources import Walk
from neurons.records.verifier import Mismatch
from neurons.replay.recompute import holdings
from neurons.replay.recompute.compare import Comparison
from neurons.replay.recompute.history import History
from neurons.replay.recompute.window import Retrial
from neurons.replay.replay import TOLERANCE, Measure, Recomputed
from neurons.storage.fetch import NotFound
from neurons.training import model
from neurons.training.dataset import Dataset
from neurons.training.devices import DeviceConfig
from neurons.training.evaluator import LossEvaluator
from neurons.training.memory_estimate import default_micro_batch
from neurons.validation.scoring import PAST_RECORDS


@dataclass(frozen=True, kw_only=True)
class Means:
    data_from: Sequence[str] = ()
    local_buckets: bool = False
    device: str = "auto"
    micro_batch: int | None = None
    tolerance: float = TOLERANCE


class Recomputer:
    def __init__(self, means: Means, walk: Walk) -> None:
        manifest, paths = walk.manifest.doc, RunPaths.of(walk.manifest)
        device_config = DeviceConfig.choose(means.device, "fp32", trains=False)
        held = holdings.locate(walk.source, walk.verifier.run, means.data_from, means.local_buckets)
        if (owner := held.holder_of(paths.shard(manifest.data.held_out.digest))) is None:
            raise UserError(
                f"the run's training data is not at {walk.source.name} or beside it; "
                "name the owner's bucket with --data-from DIR or --data-from ADDRESS"
            )
        network = model.build(manifest.model, device_config.device)
        usual = default_micro_batch(manifest.data.sequence_length)
        data = Dataset(manifest.data, held, owner, paths)
        self.evaluator = LossEvaluator(
            network, data, manifest.outer.lr, means.micro_batch or usual, device_config
        )
        self.history = History(walk, held, model.parameters(network))
        self.past = deque[dict[Identity, PastWindow]](maxlen=PAST_RECORDS)
        self.result = Recomputed(means.tolerance)
        self._last: Record | None = None

    def check(self, record: Record) -> Measure | None:
        result, comparison = self.result, Comparison(record.window, self.result.tolerance)
        self._check_seed(record)
        try:
            retrial = Retrial(record, self.history, self.evaluator, list(self.past))
            retrial.check(comparison)
        except NotFound as error:
            result.gone.add(record.window)
            result.first_gone = result.first_gone or str(error)
            return None
        except MeasurementError as error:
            raise Mismatch(record.window, f"it has a record, but cannot be measured: {error}") from error
        result.done.add(record.window)
        result.largest_difference = max(result.largest_difference, comparison.largest)
        if retrial.taken != retrial.drawn:
            result.cut_short.add(record.window)
        if retrial.other_norm:
            result.other_norm.add(record.window)
        return retrial.measure

    def note(self, record: Record) -> None:
        self.past.append(record.passed())
        self._last = record

    def _check_seed(self, record: Record) -> None:
        """On other data than it was given, a miner would prove nothing."""
        last = self._last
        if record.window == 0:
            due = record.run
        # Across an amendment that it saw late, a validator may have had another seal block in mind.
        elif last and not record.missed and last.proposed.revision == record.proposed.revision:
            due = last.commit_hash
        else:
            return
        if record.data_seed != due:
            raise Mismatch(record.window, "its data seed is not the one that the window before it gives")
