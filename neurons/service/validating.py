"""What running a validator adds to its loop: its copy on disk, and the upkeep of its bucket."""

from gauntlet.policies import Policy
from neurons.node import surviving
from neurons.run import Run
from neurons.service import retention
from neurons.service.backfill import Backfill
from neurons.service.copies import DISK, Copying
from neurons.service.repair import Repair
from neurons.service.restore import Restore
from neurons.service.roles import Means
from neurons.validation.inheritance import Inheritance
from neurons.validator import Validator


class Validating:
    def __init__(
        self, run: Run, means: Means, also: Policy | None = None, standings_from: str | None = None
    ) -> None:
        self.means, store = means, Copying(means.bucket, means.folder)
        store.keep(run.keys.manifest, run.signed.data)
        self.node = Validator(
            run,
            means.key,
            means.chain,
            store,
            micro_batch=means.micro_batch,
            compute=means.compute,
            workshop=means.workshop,
            also=also,
            copies=[DISK],
        )
        self.repair = Repair(self.node, means.bucket, store)
        journal = self.node.journal
        self.backfill, journal.restore = Backfill(store, journal.ledger), Restore(store, journal.ledger)
        if standings_from:
            journal.inheritance = Inheritance(standings_from, self.node.hotkey, means.chain, means.bucket)

    def tidy(self) -> None:
        with surviving("collect the voters' signatures"):
            self.node.certifier.collect()
        with surviving("check what we have published"):
            self.repair.check()
        with surviving("mend the copy of our records"):
            self.backfill.step()
        if keep := self.means.keep_windows:
            retention.prune_validator(self.means.bucket, self.node, self.node.window.number - keep)

    def close(self) -> None:
        """All that it knows is in its bucket already."""

    def leave(self) -> None:
        if self.node.up_to_date:
            self.node.checkpoint()
            self.node.certifier.collect()
