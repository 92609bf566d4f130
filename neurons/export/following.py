"""Taking a model along a live run, one step at a time."""

from collections.abc import Callable, Iterator

from neurons.common.errors import Outage
from neurons.export.model import Damaged, Gone, Trained


def follow(trained: Trained, wait: Callable[[], None], say: Callable[[str], None]) -> Iterator[int]:
    """Move `trained` to each later step and yield its number, until the schedule's last.

    Raises Mismatch if the records stop holding up.
    """
    trouble = None
    while trained.step < trained.manifest.outer.steps:
        try:
            moved = _advance(trained, say)
        except (Outage, Gone) as error:
            if trouble is None:
                say(f"Waiting: {error}")
            moved = False
            trouble = error
        else:
            if trouble:
                say("Following the run again.")
            trouble = None
        if moved:
            yield trained.step
        else:
            wait()


def _advance(trained: Trained, say: Callable[[str], None]) -> bool:
    lineage = trained.lineage
    due = trained.step + 1
    # This is needed even when we are behind, since a record may now have the loss, and a catalog a checkpoint.
    lineage.refresh()
    if lineage.mismatch and due not in lineage.stages:
        raise lineage.mismatch
    if due > lineage.latest:
        return False
    try:
        trained.reach(due)
    except (Gone, Damaged):
        # Only a checkpoint leads past a gap.
        if (later := next((step for step in trained.checkpoints() if step > due), None)) is None:
            raise
        trained.reach(later)
        say(f"Went from step {due - 1} to the checkpoint of step {later}: the updates are pruned or damaged.")
    return True
