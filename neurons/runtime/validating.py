"""What running a validator adds to its loop: its copy on disk, and the upkeep of its bucket."""

from gauntlet.policies import Policy
from neurons.node.base import log_outage
from neurons.protocol.run import Run
from neurons.records.backfill import Backfill
from neurons.records.bootstrap import Bootstrap
from neurons.records.local_copy import DISK, LocalCopy
from neurons.records.restore import Restore
from neurons.runtime.roles import NodeResources
from neurons.validation import retention
from neurons.validation.repair import Repair
from neurons.validator import Validator


class Validating:
    def __init__(
        self, run: Run, means: NodeResources, also: Policy | None = None, standings_from: str | None = None
    ) -> None:
        self.means, store = means, LocalCopy(means.bucket, means.folder)
        store.keep(run.paths.manifest, run.signed.data)
        self.node = Validator(
            run,
            means.key,
            means.chain,
            store,
            micro_batch=means.micro_batch,
            device_config=means.device_config,
            factory=means.factory,
            also=also,
            copies=[DISK],
        )
        self.repair = Repair(self.node, means.bucket, store)
        record_log = self.node.record_log
        self.backfill, record_log.restore = (
            Backfill(store, record_log.verifier),
            Restore(store, record_log.verifier),
        )
        if standings_from:
            record_log.bootstrap = Bootstrap(standings_from, self.node.hotkey, means.chain, means.bucket)

    def tidy(self) -> None:
        with log_outage("collect the voters' signatures"):
            self.node.certifier.collect()
        with log_outage("check what we have published"):
            self.repair.check()
        with log_outage("mend the copy of our records"):
            self.backfill.step()
        if keep := self.means.keep_windows:
            retention.prune_validator(self.means.bucket, self.node, self.node.window.number - keep)

    def close(self) -> None:
        """All that it knows is in its bucket already."""

    def leave(self) -> None:
        if self.node.up_to_date:
            self.node.checkpoint()
            self.node.certifier.collect()
