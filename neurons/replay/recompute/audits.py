"""Making a recorded audit again, and comparing the two results."""

import tempfile
from functools import cached_property
from pathlib import Path

from gauntlet.audit import AuditRules
from gauntlet.evidence import Audit, Outcome
from neurons.auditing.claim import Download, DrawnWindow, Invalid, audit
from neurons.common.scratch import Scratch
from neurons.consensus.peers import PeerClient
from neurons.protocol.records import Record
from neurons.protocol.run import Run
from neurons.records.verifier import Mismatch
from neurons.replay.recompute.compare import require_header_claims
from neurons.replay.recompute.offline import BLOCK_TIME_S, OfflineHistory, OfflineModel
from neurons.training.dataset import Dataset
from neurons.training.devices import DeviceConfig
from neurons.training.factory import ONE_RANK
from neurons.training.repeat import finish
from neurons.training.rounded_state import StateCodec
from neurons.training.trainer import Trainer

# The validator's device and precision may not be ours. So a result is false only if our errors lie on the
# other side of the tolerances by more than this share of them.
MARGIN = 0.5


def is_repeatable(result: Audit) -> bool:
    """Whether the validator says that it computed this. No bucket shows when it had an object."""
    return result.outcome in (Outcome.PASSED, Outcome.FAILED) and not result.from_voters


class AuditCheck:
    def __init__(
        self,
        history: OfflineHistory,
        model: OfflineModel,
        data: Dataset,
        micro_batch: int,
        device_config: DeviceConfig,
    ) -> None:
        self.history = history
        self.model = model
        self.data = data
        self.micro_batch = micro_batch
        self.device_config = device_config

    @cached_property
    def trainer(self) -> Trainer:
        manifest = self.history.run.manifest
        network = ONE_RANK.build_model(manifest, self.device_config)
        return Trainer(network, manifest, self.micro_batch, self.device_config)

    def check(self, result: Audit, record: Record, drew: Record, run: Run) -> None:
        """`record` holds the result. `drew` is the audited window's record, and `run` is under its revision.

        It leaves the model at that window. Raises NotFound if what it needs is gone, or Mismatch.
        """
        rules, entry = record.policy, drew.entry(result.hotkey)
        assert isinstance(rules, AuditRules) and entry, "the fold has checked that the audit was drawn"
        window = DrawnWindow.of(run, drew, entry)
        peer_client = PeerClient(run, self.history.store, self.model.master.layout, BLOCK_TIME_S)
        with tempfile.TemporaryDirectory(prefix="gauntlet-") as folder:
            sizes = StateCodec(self.trainer).sizes
            download = Download(window, peer_client, sizes, Scratch(Path(folder)), "states")
            try:
                download.fetch_next(self.history.sources)  # The update comes first.
                _require_true_claims(result, record, download)
                while download.fetch_next(self.history.sources):
                    pass
            except Invalid as error:
                fresh = window.result(Outcome.FAILED, str(error))
            else:
                self.model.reach_start_of(drew.proposed)
                lenient = rules.scaled(1 + MARGIN)
                fresh = finish(audit(download, self.trainer, self.model.params, self.data, lenient))
        if result.outcome is Outcome.PASSED and fresh.outcome is Outcome.FAILED:
            raise _false(result, record, f"is recorded as passed, but fails: {fresh.reason}")
        clearly_passes = fresh.errors is not None and rules.scaled(1 - MARGIN).fault(fresh.errors) is None
        if result.outcome is Outcome.FAILED and clearly_passes:
            raise _false(result, record, "is recorded as failed, but passes")


def _require_true_claims(result: Audit, record: Record, download: Download) -> None:
    assert download.update
    window, header = download.window, download.update.upload.header.doc
    inner = window.run.manifest.inner
    if window.entry.slices:  # Otherwise the header was served only after the window was recorded.
        require_header_claims(window.entry, header, inner, window.number)
    if result.errors and result.work != (work := header.work(inner)):
        raise _false(result, record, f"is of {result.work:g} slices of work, but its header claims {work:g}")


def _false(result: Audit, record: Record, fault: str) -> Mismatch:
    reason = f"the audit of {result.hotkey} in window {result.window} {fault}"
    return Mismatch(record.window, reason, result.hotkey)
