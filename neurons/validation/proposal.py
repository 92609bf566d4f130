"""From a window's submissions to the outer step that this validator proposes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gauntlet import loss_score, selection
from gauntlet.payout import Payout
from neurons.protocol.progress import Cause
from neurons.protocol.steps import Contribution, Head, OuterStep
from neurons.validation.submissions import Submissions
from sparseloco import Payload

Gradient = Callable[[Payload], float]  # the dot product of the gradient on random data with an update


@dataclass
class Proposal:
    step: OuterStep
    candidates: tuple[str, ...]  # who had passed the fast checks when it was made
    slopes: dict[str, float]  # of the updates that were screened
    is_published: bool
    gradient: Gradient | None  # it is as large as the model, so it is dropped after the vote


def propose(submissions: Submissions, head: Head, last: Payout, gradient: Gradient) -> Proposal:
    """Download and screen updates down the ranking until G have passed, and publish them as a step."""
    run, seed = submissions.run, submissions.seeds.reveal
    policy, top_g = run.manifest.policy, run.manifest.outer.gathered

    def slopes_of(hotkeys: Sequence[str]) -> dict[str, float]:
        if submissions.chain.head() >= submissions.last_download:
            return {}
        updates = submissions.download(hotkeys)
        return {hotkey: loss_score.slope(gradient, update) for hotkey, update in updates.items()}

    candidates = [entry for entry in submissions.entries({}) if entry.verdict.ok]
    ranking = selection.rank(candidates, policy, last, seed)
    slopes = selection.fill_slots(ranking, top_g, policy.screen, slopes_of)
    step = step_of(
        selection.gather_set(submissions.entries(slopes), seed, top_g, policy.screen), submissions, head
    )
    # If our own link found nothing, another voter's proposal should lead.
    is_published = submissions.checked_in_time and (bool(step.updates) or not submissions.link_failed)
    if is_published:
        submissions.peer_client.store.write(run.paths.proposal(step.window), step.encode())
    return Proposal(step, tuple(entry.hotkey for entry in candidates), slopes, is_published, gradient)


def step_of(hotkeys: Sequence[str], submissions: Submissions, head: Head) -> OuterStep:
    updates = [Contribution(hotkey=h, header=submissions.commitments[h].digest) for h in hotkeys]
    return head.extended(submissions.window.number, submissions.run.revision, updates)


def stall_cause(proposal: Proposal, submissions: Submissions) -> Cause | None:
    """Why we have no updates to vote for in time, if we have none."""
    if not submissions.checked_in_time or submissions.chain.head() >= submissions.window.close:
        return Cause.TOO_SLOW
    if proposal.step.updates:
        return None
    if not submissions.commitments:
        return Cause.NO_UPDATES
    return Cause.ALL_REFUSED if proposal.slopes.keys() >= set(submissions.passed()) else Cause.TOO_SLOW
