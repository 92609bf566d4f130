"""The calls that this node takes, each as an action on the embedded chain."""

from collections.abc import Callable

from neurons.chain import ChainError
from neurons.chain.embedded import EmbeddedChain
from neurons.chain.rpc import fields
from neurons.sandbox.fake_subtensor.errors import invalid_transaction, undecodable
from neurons.sandbox.fake_subtensor.extrinsics import Extrinsic
from neurons.sandbox.fake_subtensor.runtime import read_compact

COMMIT = "Commitments.set_commitment"
ENCRYPTED_WEIGHTS = "SubtensorModule.commit_timelocked_mechanism_weights"
INFO_AT = 4  # in the call, after its index and the netuid
LAST_RAW, LAST_HASH, TIMELOCK, BIG_RAW = 129, 133, 134, 136  # a field's first byte
MAX_BYTES = {TIMELOCK: 1024, BIG_RAW: 512}
# In these cases the real chain's name for a refusal depends on the call.
RENAMED = {
    (COMMIT, "HotKeyNotRegisteredInSubNet"): "AccountNotAllowedCommit",
    (COMMIT, "SubnetNotExists"): "AccountNotAllowedCommit",
    (ENCRYPTED_WEIGHTS, "SettingWeightsTooFast"): "CommittingWeightsTooFast",
}


class RawCommitment(bytes):
    """A slot's data that keeps the fields it was sent as, so that odd ones are served as they came."""

    info: bytes


def require_supported(extrinsic: Extrinsic) -> None:
    if extrinsic.name not in _ACTIONS:
        raise invalid_transaction(f"Transaction call is not expected: this node has no {extrinsic.name}")
    if extrinsic.name == COMMIT:
        _size_bytes(extrinsic.call[INFO_AT:])


def dispatch(chain: EmbeddedChain, netuid: int, extrinsic: Extrinsic) -> str | None:
    """Apply the call. Returns the name of the error, if the chain refuses it."""
    try:
        if extrinsic.args["netuid"] != netuid:
            raise ChainError("SubnetNotExists")
        if extrinsic.args.get("mecid"):
            raise ChainError("MechanismDoesNotExist")
        _ACTIONS[extrinsic.name](chain, extrinsic)
    except ChainError as error:
        name = str(error).partition(":")[0]
        return RENAMED.get((extrinsic.name, name), name)
    return None


def _commit(chain: EmbeddedChain, extrinsic: Extrinsic) -> None:
    given = extrinsic.args["info"]["fields"]
    if len(given) > fields.MAX_FIELDS:
        raise ChainError("TooManyFieldsInCommitmentInfo")
    data = RawCommitment(fields.join(given))
    data.info = extrinsic.call[INFO_AT:]
    chain.fill_slot(extrinsic.sender, data, _size_bytes(data.info))


def _size_bytes(info: bytes) -> int:
    """The fields' total size. We read the encoding, because a decoded BigRaw does not tell its length."""
    count, at = read_compact(info, 0)
    total = 0
    for _ in range(count):
        kind = info[at]
        at += 1
        if kind in MAX_BYTES:
            size, at = read_compact(info, at)
        elif kind <= LAST_RAW:
            size = max(kind - 1, 0)
        else:
            size = 32 if kind <= LAST_HASH else 0
        if kind > BIG_RAW or size > MAX_BYTES.get(kind, size):
            raise undecodable()
        total += size
        at += size + (8 if kind == TIMELOCK else 0)  # A timelock ends with its round.
    return total


def _set_weights(chain: EmbeddedChain, extrinsic: Extrinsic) -> None:
    uids, weights = extrinsic.args["dests"], extrinsic.args["weights"]
    if chain.limits.commit_reveal:
        raise ChainError("CommitRevealEnabled")
    if len(uids) != len(weights):
        raise ChainError("WeightVecNotEqualSize")
    if len(set(uids)) != len(uids):
        raise ChainError("DuplicateUids")
    chain.set_weights(extrinsic.sender, dict(zip(uids, weights, strict=True)), extrinsic.args["version_key"])


_ACTIONS: dict[str, Callable[[EmbeddedChain, Extrinsic], None]] = {
    COMMIT: _commit,
    "SubtensorModule.set_weights": _set_weights,
    "SubtensorModule.set_mechanism_weights": _set_weights,
    ENCRYPTED_WEIGHTS: lambda chain, extrinsic: chain.commit_encrypted_weights(extrinsic.sender),
}
