"""What the SDK's many exceptions mean: a refusal, a request to slow down, or a reason to try again."""

import re

import bittensor as bt
from bittensor._transport.errors import RpcPolicyRejection, StateDiscardedError, SubstrateRequestException

from neurons.chain import ChainError, MayNotSetWeights

MAX_BACK_OFF_S = 300.0
RATE_LIMIT_CODES = (-32004, -32005)  # The SDK knows them only with certain messages.
_TOO_MANY = re.compile(r"rate limit|too many requests", re.IGNORECASE)
# The SDK makes these checks before it signs, and leaves out the name that the chain would give.
_NAMES = {
    bt.ErrorCode.NOT_REGISTERED: "HotKeyNotRegisteredInSubNet",
    bt.ErrorCode.RATE_LIMITED: "SettingWeightsTooFast",
    bt.ErrorCode.INVALID_ARGUMENT: "WeightVecLengthIsLow",
}


def unwrap(error: BaseException) -> BaseException:
    """The SDK raises one type for its own checks and for the transport's failures. The cause tells which."""
    return (error.__cause__ or error) if isinstance(error, bt.BittensorError) else error


def refusal(error: BaseException) -> ChainError | None:
    """The error to raise, if another try would end the same way."""
    if isinstance(error, ChainError):
        return error
    if isinstance(error, StateDiscardedError):
        return ChainError("State already discarded: the block is older than this endpoint keeps")
    if isinstance(error, bt.ChainError) and error.code == bt.ErrorCode.NOT_AUTHORIZED:
        return MayNotSetWeights(f"NeuronNoValidatorPermit: {plain(error)}")
    if isinstance(error, bt.ChainError) and error.code in _NAMES:
        return ChainError(f"{_NAMES[error.code]}: {plain(error)}")
    if isinstance(error, bt.BittensorError):
        return ChainError(plain(error))
    return None


def is_rate_limit(error: BaseException) -> bool:
    if not isinstance(error, SubstrateRequestException):
        return False
    return (
        isinstance(error, RpcPolicyRejection)
        or rpc_code(error) in RATE_LIMIT_CODES
        or bool(_TOO_MANY.search(str(error)))
    )


def is_unreadable(error: BaseException) -> bool:
    """Whether the endpoint has answered, and the SDK could make nothing of it."""
    return not isinstance(error, SubstrateRequestException | OSError)


def rpc_code(error: SubstrateRequestException) -> object:
    body = (error.payload or {}).get("error")
    return body.get("code") if isinstance(body, dict) else None


def asked_wait_s(error: BaseException) -> float:
    asked = error.retry_after if isinstance(error, RpcPolicyRejection) else None
    return min(float(asked), MAX_BACK_OFF_S) if asked and re.fullmatch(r"\d+(\.\d+)?", asked) else 0.0


def describe(error: BaseException) -> str:
    if is_rate_limit(error):
        return f"it limits our requests ({plain(error)})"
    if not is_unreadable(error):
        text = plain(error).replace("could not connect to any endpoint", "no connection")
        return text.replace("RPC request failed after exhausting endpoint retries", "the connection dropped")
    return f"its answer could not be read ({type(error).__name__}: {plain(error)})"


def plain(text: object) -> str:
    """An endpoint wrote part of this, so it is cut short and cleared of control codes and of URLs."""
    line = " ".join("".join(c if c.isprintable() else " " for c in str(text)[:1000]).split())
    return re.sub(r"\w+://\S+", "the endpoint", line)[:300]
