"""Who votes, as an owner writes it in run.toml or gives it to `gauntlet run amend`."""

import re
from collections.abc import Iterable, Mapping

from bittensor.wallets import is_bittensor_address

from neurons.chain import Metagraph
from neurons.common.errors import UserError
from neurons.protocol.certificates import is_majority
from neurons.protocol.manifest import MAX_VOTERS

BY_STAKE = "stake"


def choose(texts: Iterable[str], source: str, graph: Metagraph | None) -> dict[str, int]:
    """The voters and their weights, from the word `stake` or from entries between commas or spaces."""
    entries = re.sub(r"\s*=\s*", "=", " ".join(texts)).replace(",", " ").split()
    if [entry.lower() for entry in entries] == [BY_STAKE]:
        if graph is None:
            raise UserError(f'{source} is "{BY_STAKE}", which needs the subnet; give --network and --netuid')
        return _by_stake(graph)
    voters = _parse(entries, source)
    if graph:
        _require_registered(voters, graph)
    return voters


def _parse(entries: Iterable[str], source: str) -> dict[str, int]:
    """Each entry is HOTKEY, which has a weight of 1, or HOTKEY=WEIGHT."""
    voters: dict[str, int] = {}
    for entry in entries:
        hotkey, weighted, weight = entry.partition("=")
        if not is_bittensor_address(hotkey):
            raise UserError(f"{source} holds {hotkey!r:.60}, which is not a hotkey's address")
        if weighted and not re.fullmatch("[1-9][0-9]{0,17}", weight):
            raise UserError(
                f"{source} gives {hotkey} the weight {weight!r:.30}; give a whole number from 1 to 10^17"
            )
        if hotkey in voters:
            raise UserError(f"{source} names {hotkey} twice; to give it more weight, write {hotkey}=2")
        voters[hotkey] = int(weight or 1)
    if not voters:
        raise UserError(f"{source} is empty, so nobody could vote; name a hotkey, or leave it out")
    if len(voters) > MAX_VOTERS:
        raise UserError(f"{source} names {len(voters)} hotkeys, and a run has at most {MAX_VOTERS} voters")
    return voters


def _by_stake(graph: Metagraph) -> dict[str, int]:
    """Every hotkey with a permit, weighted by its stake now."""
    staked = sorted((n for n in graph.neurons.values() if n.permit and n.stake), key=lambda n: -n.stake)
    if not staked:
        raise UserError("no hotkey has both stake and a permit; name the voters by their hotkeys")
    return {neuron.hotkey: neuron.stake for neuron in staked[:MAX_VOTERS]}


def _require_registered(voters: Mapping[str, int], graph: Metagraph) -> None:
    """Only a registered hotkey can write its vote on chain."""
    if not is_majority(graph.neurons, voters):
        missing = ", ".join(hotkey for hotkey in voters if hotkey not in graph.neurons)
        raise UserError(
            f"no step could win, since these voters are not registered on the subnet: {missing}; "
            "register them first, or name others"
        )
