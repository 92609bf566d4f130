"""The quick checks, which need no torch. `gauntlet doctor` lists them all; a node stops at the first to fail.

Each returns what it found, or raises with the remedy.
"""

import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from neurons.common.errors import Caution, Outage, UserError
from neurons.protocol.commitments import FIXED
from neurons.protocol.windows import writes_an_epoch
from neurons.runtime import chain_checks, run_checks
from neurons.runtime.context import NodeContext
from neurons.storage import StoreError
from neurons.storage.client import Refused

READ_TIMEOUT_S = 15.0
LEAST_COST_BYTES = 100  # of one commitment


@dataclass(frozen=True)
class Check:
    name: str
    test: Callable[[NodeContext, str], str]  # given the role
    needs: tuple[str, ...] = ()


def wallet(context: NodeContext, role: str) -> str:
    return f"hotkey {context.hotkey}"


def chain(context: NodeContext, role: str) -> str:
    return f"subnet {context.netuid} on {context.chain.endpoint}, at block {context.chain.finalized():,}"


def registration(context: NodeContext, role: str) -> str:
    neuron = context.graph.neurons.get(context.hotkey)
    if neuron is None:
        raise UserError(
            f"hotkey {context.hotkey} is not registered on subnet {context.netuid}; register it, which "
            f"costs a fee from the coldkey: {context.btcli('subnets register')}"
        )
    return f"uid {neuron.uid}"


def coldkey(context: NodeContext, role: str) -> str:
    graph = context.graph
    owners = (
        context.hotkey == graph.owner_hotkey or graph.neurons[context.hotkey].coldkey == graph.owner_coldkey
    )
    if role == "miner" and owners:
        raise Caution(
            "this miner is under the subnet owner's coldkey, so the chain burns what it earns; "
            "register a hotkey of another coldkey"
        )
    return "not needed on this machine"


def bucket(context: NodeContext, role: str) -> str:
    """Write, and then read as the others would."""
    store, key = context.bucket, f"probe-{uuid.uuid4().hex}"
    try:
        store.write(key, key.encode())
    except Refused as error:  # trying again would not help
        raise UserError(str(error)) from error
    try:
        found = store.read(store.address, key, limit=len(key), timeout_s=READ_TIMEOUT_S)
        fault = None if found == key.encode() else "it is not there"
    except StoreError as error:
        fault = str(error)
    finally:
        store.delete([key])
    if fault:
        remedy = (
            "make the bucket public, and check that GAUNTLET_BUCKET_PUBLIC_URL is its root"
            if store.settings.public_url
            else "check GAUNTLET_BUCKET_READ_KEY_ID and GAUNTLET_BUCKET_READ_SECRET"
        )
        raise Outage(f"we wrote to the bucket, but other nodes could not read that ({fault}); {remedy}")
    return f"{store.settings.name}: written, and read back as others would"


def published_key(context: NodeContext, role: str) -> str:
    if context.bucket.published_key_can_write():
        raise UserError(
            "the address that would go on chain lets anyone write to the bucket; "
            "allow the public, and the read key, only to get and list objects"
        )
    return "it cannot write"


def address(context: NodeContext, role: str) -> str:
    """Our address goes into every commitment, and the owner's is how nodes find the run."""
    graph, store = context.graph, context.bucket
    if context.hotkey == graph.owner_hotkey and not store.sizes(context.run.paths.manifest):
        raise UserError(
            "this is the owner's hotkey, and nodes look for the run in whatever bucket it names on chain; "
            "give the bucket that `gauntlet run create` used"
        )
    cost = max(FIXED.size + len(store.address), LEAST_COST_BYTES)
    writes = writes_an_epoch(graph.tempo_blocks, context.run.manifest.timing.window_blocks)
    if cost * writes > (budget := context.chain.commitment_budget_bytes()):
        raise UserError(
            f"an epoch takes {writes} commitments of {cost} bytes, and the chain allows {budget:,} in all; "
            "use a shorter address, such as a GAUNTLET_BUCKET_PUBLIC_URL"
        )
    return f"{writes} commitments of {cost} bytes fit an epoch's {budget:,}"


def require_owner(context: NodeContext) -> None:
    """Before the owner publishes anything."""
    context.require_subnet()
    if context.hotkey != (owner := context.graph.owner_hotkey):
        raise UserError(
            f"hotkey {context.hotkey} does not own subnet {context.netuid}; "
            f"give the --wallet and --wallet-hotkey of {owner}"
        )
    for test in chain_checks.runtime, chain_checks.commitments, registration, bucket, published_key:
        with suppress(Caution):
            test(context, "owner")


QUICK = (
    Check("wallet", wallet),
    Check("chain", chain),
    Check("runtime", chain_checks.runtime, ("chain",)),
    Check("request rate", chain_checks.request_rate, ("chain",)),
    Check("commitments", chain_checks.commitments, ("chain",)),
    Check("registration", registration, ("wallet", "chain")),
    Check("permit", chain_checks.permit, ("runtime", "registration")),
    Check("weights", chain_checks.weights, ("runtime", "registration")),
    Check("coldkey", coldkey, ("registration",)),
    Check("bucket", bucket, ("wallet",)),
    Check("published key", published_key, ("bucket",)),
    Check("manifest", run_checks.manifest, ("chain",)),
    Check("address", address, ("bucket", "manifest")),
    Check("voter", run_checks.voter, ("wallet", "manifest")),
    Check("quorum", run_checks.quorum, ("wallet", "manifest")),
)
