"""A voter's choice among the voters' proposals."""

from collections import Counter
from collections.abc import Mapping, Sequence

from loguru import logger

from neurons.consensus.peers import LEAST_TIMEOUT_S
from neurons.consensus.tally import Ballot
from neurons.protocol.steps import Contribution, Head, OuterStep
from neurons.validation.proposal import Proposal, step_of
from neurons.validation.submissions import Submissions

VOTING_BLOCKS = 2  # before the close, that are kept for our own vote
TRIES = 2  # to fetch a proposal's updates


def leading_step(hotkey: str, ours: Proposal, submissions: Submissions) -> OuterStep | None:
    """The first proposal in order that we can fetch, check and mirror in time. None if that is our own.

    The order turns with each window in which the model did not move. So a voter that splits the vote, by
    showing each of us another proposal, loses the lead; and one that serves well keeps it.
    """
    run, window = submissions.run, submissions.window
    voters = run.manifest.voters
    ballot = Ballot.read(run, submissions.chain, window.propose)
    addresses = {voter: address for voter, address in ballot.addresses.items() if voter in voters}
    # Our own bucket is read too if we have published nothing, since it may hold one from before a restart.
    unread = {voter: a for voter, a in addresses.items() if not (ours.is_published and voter == hotkey)}
    published = submissions.peer_client.proposals(unread, window.number)
    steps = {voter: step for voter, step in published.items() if _is_well_formed(step, ours, submissions)}
    if ours.is_published and hotkey in addresses:
        steps[hotkey] = ours.step
    order = [voter for voter in ballot.proposer_order(window.number - ours.step.applied) if voter in steps]
    common = _common_updates(steps, voters)
    for voter in sorted(order, key=lambda voter: not _is_close_to(common, steps[voter])):
        if ours.is_published and voter == hotkey:
            break
        if _fetch_updates(steps[voter], addresses[voter], submissions) and _is_downhill(
            steps[voter], ours, submissions
        ):
            return steps[voter]
        logger.warning("The proposal of {} does not pass our checks", voter)
    return None


def _is_well_formed(step: OuterStep, ours: Proposal, submissions: Submissions) -> bool:
    """Whether it extends our head with at most G committed updates, none of them twice."""
    hotkeys = [part.hotkey for part in step.updates]
    if len(hotkeys) != len(submissions.commitments.keys() & hotkeys):
        return False
    fits = len(hotkeys) <= submissions.run.manifest.outer.gathered
    return fits and step == step_of(hotkeys, submissions, Head.before(ours.step))


def _fetch_updates(step: OuterStep, address: str, submissions: Submissions) -> bool:
    """Whether all its updates are valid. Its proposer must serve those that we lack."""
    hotkeys = [part.hotkey for part in step.updates]
    for _ in range(TRIES):
        # A bucket that hangs must not cost us our vote.
        if (blocks := submissions.window.close - VOTING_BLOCKS - submissions.chain.head()) >= 0:
            timeout_s = max(blocks * submissions.chain.block_time_s, LEAST_TIMEOUT_S)
            _recover(hotkeys, address, timeout_s, submissions)
        if submissions.updates.keys() >= set(hotkeys):
            return True
    return False


def _recover(hotkeys: Sequence[str], address: str, timeout_s: float, submissions: Submissions) -> None:
    submissions.in_parallel(lambda hotkey: submissions.recover(hotkey, [address], timeout_s), hotkeys)


def _is_downhill(step: OuterStep, ours: Proposal, submissions: Submissions) -> bool:
    """Only the sign counts, since the screen's threshold depends on which updates a validator screened."""
    if submissions.run.manifest.policy.screen is None:
        return True
    assert ours.screen
    payloads = (submissions.updates[part.hotkey].payload for part in step.updates)
    return all(ours.screen.slope(payload) > 0 for payload in payloads)


def _common_updates(steps: Mapping[str, OuterStep], weights: Mapping[str, int]) -> set[Contribution]:
    """The updates that over half of the proposing weight has chosen."""
    backing = Counter[Contribution]()
    for hotkey, step in steps.items():
        backing.update(dict.fromkeys(step.updates, weights[hotkey]))
    total = sum(weights[hotkey] for hotkey in steps)
    return {part for part, weight in backing.items() if 2 * weight > total}


def _is_close_to(common: set[Contribution], step: OuterStep) -> bool:
    """Views differ a little. But a leader may neither leave out half of those updates, nor outnumber them."""
    most = max(len(common), len(step.updates))
    return 2 * len(common.intersection(step.updates)) > most or not most
