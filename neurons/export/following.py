"""Taking a model along a live run, one step at a time."""

from collections.abc import Callable, Iterator

from neurons.common.errors import Outage
from neurons.export.model import StepDamaged, StepUnavailable, TrainedModel


def follow(trained: TrainedModel, wait: Callable[[], None], say: Callable[[str], None]) -> Iterator[int]:
    """Move `trained` to each later step and yield its number, until the schedule's last.

    Raises Mismatch if the records stop holding up.
    """
    trouble = None
    while trained.step < trained.manifest.outer.steps:
        try:
            moved = _advance(trained, say)
        except (Outage, StepUnavailable) as error:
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


def _advance(trained: TrainedModel, say: Callable[[str], None]) -> bool:
    index = trained.step_index
    due = trained.step + 1
    # Even when we are behind, a record may by now have the loss, and a catalog a checkpoint.
    index.refresh()
    if index.mismatch and due not in index.entries:
        raise index.mismatch
    if due > index.latest:
        return False
    try:
        trained.reach(due)
    except (StepUnavailable, StepDamaged):
        # Only a checkpoint leads past a gap.
        if (later := next((step for step in index.checkpoints() if step > due), None)) is None:
            raise
        trained.reach(later)
        say(f"Went from step {due - 1} to the checkpoint of step {later}: the updates are pruned or damaged.")
    return True
