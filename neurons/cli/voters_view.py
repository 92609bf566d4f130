"""Who votes and who does not, as `run create` and `run amend` tell the owner."""

from collections.abc import Mapping

from neurons.chain import Chain
from neurons.protocol.amendments import describe_voters
from neurons.protocol.commitments import Kind
from neurons.protocol.discovery import all_commitments

NAMED = 10  # hotkeys in one list


def describe(voters: Mapping[str, int] | None, owner: str | None) -> list[str]:
    """`voters` is None for an owner whose hotkey is not known."""
    if voters is None or len(voters) == 1:
        who = "the owner's hotkey" if voters is None else next(iter(voters))
        return [
            f"Voters  {who}{', the owner,' if who == owner else ''} alone",
            "The run waits for it: the model moves only while that hotkey runs `gauntlet validator`.",
        ]
    return [
        f"Voters  {describe_voters(voters)}",
        "The run waits for them: the model moves only while voters with over half of that weight run "
        "`gauntlet validator`.",
    ]


def non_voters(voters: Mapping[str, int], chain: Chain) -> list[str]:
    """The subnet's other validators: those that have committed as one, and then the other permit holders."""
    block = chain.finalized()
    graph, committed = chain.metagraph(block), all_commitments(chain, block)
    # A staked miner has a permit too, and `run create` names the owner's bucket as a validator would.
    running = [
        hotkey
        for hotkey, commitment in committed.items()
        if commitment.kind is Kind.VOTE or (commitment.kind is Kind.HELLO and hotkey != graph.owner_hotkey)
    ]
    miners = {hotkey for hotkey, commitment in committed.items() if commitment.kind is Kind.UPDATE}
    by_stake = sorted(graph.neurons.values(), key=lambda neuron: -neuron.stake)
    permitted = [neuron.hotkey for neuron in by_stake if neuron.permit and neuron.hotkey not in miners]
    return [hotkey for hotkey in dict.fromkeys([*running, *permitted]) if hotkey not in voters]


def describe_non_voters(hotkeys: list[str]) -> list[str]:
    if not hotkeys:
        return []
    more = [f"  and {len(hotkeys) - NAMED} more"] if len(hotkeys) > NAMED else []
    return [
        "These validators do not vote, so they can score and set weights but cannot move the model:",
        *(f"  {hotkey}" for hotkey in hotkeys[:NAMED]),
        *more,
        "To add one, name all the voters in `gauntlet run amend --voters HOTKEY HOTKEY ...`, or before a run "
        "is published in agreement.validators.",
    ]
