"""What we need of the chain's runtime, and how one that is too new shows."""

from bittensor._transport.contract import MetadataIR

from neurons.chain.rpc.connection import Substrate

TESTED_SPEC = 461  # of the metadata that the loopback node serves
NEEDED = (
    "Commitments.CommitmentOf",
    "Commitments.MaxSpace",
    "Commitments.set_commitment",
    "SubnetInfoRuntimeApi.get_metagraph",
    "SubtensorModule.CommitRevealWeightsEnabled",
    "SubtensorModule.LastUpdate",
    "SubtensorModule.MaxWeightsLimit",
    "SubtensorModule.MinAllowedWeights",
    "SubtensorModule.StakeThreshold",
    "SubtensorModule.Uids",
    "SubtensorModule.WeightsSetRateLimit",
    "SubtensorModule.commit_timelocked_mechanism_weights",
    "SubtensorModule.set_mechanism_weights",
    "System.Account",
)


async def spec(substrate: Substrate) -> int:
    """The runtime's version. This needs no metadata, so it works even if the SDK cannot decode that."""
    return int((await substrate.connection.rpc_request("state_getRuntimeVersion", [None]))["specVersion"])


def missing(metadata: MetadataIR) -> list[str]:
    offered = {f"{api.name}.{method}" for api in metadata.runtime_apis for method in api.methods}
    for pallet in metadata.pallets:
        offered |= {f"{pallet.name}.{call.name}" for call in pallet.calls}
        offered |= {f"{pallet.name}.{item.name}" for item in pallet.storage}
    return [name for name in NEEDED if name not in offered]


def too_new(found: int) -> str:
    return f"the chain's runtime is spec {found}, newer than the {TESTED_SPEC} that this release knows"
