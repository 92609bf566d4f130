"""The checks of what the chain and the subnet allow: commitments, weights, and our rate of requests."""

from neurons.chain.rpc import runtime as runtimes
from neurons.common.errors import UPDATE, Caution, UserError
from neurons.runtime.context import NodeContext

RAO = 10**9  # in one unit of stake
LEAST_REQUESTS_A_BLOCK = 1.0  # with fewer, a commitment takes longer than a phase
USUAL_REQUESTS_A_BLOCK = 3.0


def runtime(context: NodeContext, role: str) -> str:
    spec, missing = context.chain.runtime()
    newer = spec > runtimes.TESTED_SPEC
    if missing:
        lacks = f"lacks {', '.join(missing)}"
        if newer:
            raise UserError(f"{runtimes.too_new(spec)}, and {lacks}; {UPDATE}")
        raise UserError(f"the chain's runtime is spec {spec}, which {lacks}; use a current subtensor")
    if newer:
        raise Caution(f"{runtimes.too_new(spec)}; it has all that we call, but if a write fails, {UPDATE}")
    return f"spec {spec}"


def request_rate(context: NodeContext, role: str) -> str:
    rate, block_time_s = context.chain.requests_per_s, context.chain.block_time_s
    if rate is None:
        return f"no limit, with a block every {block_time_s:g} s"
    found = f"{rate:g} requests a second, with a block every {block_time_s:g} s"
    remedy = (
        f"raise --rpc-rate to {USUAL_REQUESTS_A_BLOCK / block_time_s:.3g}, or to 0 for a node of your own"
    )
    if rate * block_time_s < LEAST_REQUESTS_A_BLOCK:
        raise UserError(f"{found}, are too few to commit in time; {remedy}")
    if rate * block_time_s < USUAL_REQUESTS_A_BLOCK:
        raise Caution(f"{found}, may be too few to commit in time; {remedy}")
    return found


def commitments(context: NodeContext, role: str) -> str:
    if context.chain.commitments_are_paid():
        raise UserError(
            f"subnet {context.netuid} charges for commitments, so it refuses the free ones that nodes make "
            "(FreeCommitmentDisabled); its owner must switch the commitment burn off"
        )
    return "free"


def permit(context: NodeContext, role: str) -> str:
    """Only weights depend on a permit or on stake. Votes need neither, so this never fails."""
    if role != "validator":
        return "a miner needs none"
    graph = context.graph
    me, owns = graph.neurons[context.hotkey], context.hotkey == graph.owner_hotkey
    threshold = 0 if owns else context.chain.stake_threshold()
    add_stake = context.btcli("stake add --amount AMOUNT")
    if me.stake < threshold:
        raise Caution(
            f"this hotkey's stake of {me.stake / RAO:,.10g} is under the chain's threshold of "
            f"{threshold / RAO:,.10g}, so it can score and vote, but sets no weights; add stake: {add_stake}"
        )
    if not me.permit and not owns:
        raise Caution(
            "this hotkey has no validator permit, so it can score and vote, but sets no weights; permits go "
            f"to the largest stakes at each epoch, so wait for the next, or add stake: {add_stake}"
        )
    if not me.stake:
        raise Caution(f"this hotkey has no stake, so its weights count for nothing; add some: {add_stake}")
    return "held" if me.permit else "the owner needs none, and gets one at the next epoch"


def weights(context: NodeContext, role: str) -> str:
    if role != "validator":
        return "a miner sets none"
    faults = []
    if (least := context.graph.min_weights) > 1:
        faults.append(
            f"the subnet refuses weights on fewer than {least} uids, so pay cannot always be set; its owner "
            "should set min_allowed_weights to 1"
        )
    if (limit := context.chain.max_weight()) < 1:
        faults.append(
            f"the subnet's MaxWeightsLimit clips each weight to {limit:.1%}, also the burn, so the chain may "
            "pay other shares than the records; its owner should have that limit raised to 65535"
        )
    if faults:
        raise Caution(". Also, ".join(faults))
    return "the subnet takes any"
