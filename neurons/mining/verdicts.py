"""Telling a miner's operator what the validators made of its updates."""

from neurons.common.events import log_event
from neurons.consensus.fork_choice import HeadTracker
from neurons.records.published import PublishedRecords
from neurons.storage.fetch import NotFound


def log_verdict(tracker: HeadTracker, hotkey: str, window: int) -> None:
    """`window` is the last one that closed."""
    history = tracker.history
    record = PublishedRecords(history.store, history.run.id, tracker.ballot.addresses).record(window)
    gathered, outcome = _outcome(tracker, hotkey, window)
    entry = record.entry(hotkey) if record else None
    if record is None or entry is None:
        message = f"No validator's verdict on us for window {window} could be read; {outcome}"
        log_event("no_verdict", message, "WARNING", gathered=int(gathered))
        return
    verdict, pay = entry.verdict, record.weights.get(hotkey, 0.0)
    reason = f" ({verdict.reason})" if verdict.reason else ""
    log_event(
        "verdict",
        f"Verdict on window {window}: {verdict.code}{reason}; "
        f"{outcome}, {pay:.1%} of the pay, by {record.validator[:8]}",
        "INFO" if verdict.ok else "WARNING",
        verdict=verdict.code.value,
        verdict_window=window,
        verdict_ok=int(verdict.ok),
        gathered=int(gathered),
        pay_share=pay,
    )


def _outcome(tracker: HeadTracker, hotkey: str, window: int) -> tuple[bool, str]:
    """Whether the step that won the window holds our update, and the words for it."""
    head, history = tracker.final, tracker.history
    if tracker.tallied != window or history.run.manifests.last_rollback(window + 1) > window:
        return False, "it is not known to be part of the model"
    if head.window != window:
        return False, "not gathered (no step won)"
    try:
        gathered = any(part.hotkey == hotkey for part in history.step(head.step).updates)
    except NotFound:
        return False, "the step that won could not be read"
    return gathered, "gathered" if gathered else "not gathered"
