"""What the SDK's many exceptions mean: a refusal, a request to slow down, or a reason to try again."""

import re

import bittensor as bt
from bittensor._transport.errors import RpcPolicyRejection, StateDiscardedError, SubstrateRequestException

from neurons.chain import ChainError

MAX_BACK_OFF_S = 300.0
_TOO_MANY = re.compile(r"rate limit|too many requests", re.IGNORECASE)
# The SDK makes these checks before it signs, and leaves out the name that the chain would give.
_NAMES = {
    bt.ErrorCode.NOT_REGISTERED: "HotKeyNotRegisteredInSubNet",
    bt.ErrorCode.RATE_LIMITED: "SettingWeightsTooFast",
    bt.ErrorCode.NOT_AUTHORIZED: "NeuronNoValidatorPermit",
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
    if isinstance(error, bt.ChainError) and error.code in _NAMES:
        return ChainError(f"{_NAMES[error.code]}: {plain(error)}")
    if isinstance(error, bt.BittensorError):
        return ChainError(plain(error))
    return None


def is_rate_limit(error: BaseException) -> bool:
    return isinstance(error, RpcPolicyRejection) or (
        isinstance(error, SubstrateRequestException) and bool(_TOO_MANY.search(str(error)))
    )


def asked_wait_s(error: BaseException) -> float:
    asked = error.retry_after if isinstance(error, RpcPolicyRejection) else None
    return min(float(asked), MAX_BACK_OFF_S) if asked and re.fullmatch(r"\d+(\.\d+)?", asked) else 0.0


def describe(error: BaseException) -> str:
    if is_rate_limit(error):
        return f"it limits our requests ({plain(error)})"
    if isinstance(error, SubstrateRequestException | OSError):
        text = plain(error).replace("could not connect to any endpoint", "no connection")
        return text.replace("RPC request failed after exhausting endpoint retries", "the connection dropped")
    return f"its answer could not be read ({type(error).__name__}: {plain(error)})"


def plain(text: object) -> str:
    """An endpoint wrote part of this, so it is cut short and cleared of control codes and of URLs."""
    line = " ".join("".join(c if c.isprintable() else " " for c in str(text)[:1000]).split())
    return re.sub(r"\w+://\S+", "the endpoint", line)[:300]
