"""Stage 1: the checks that every miner gets in every window."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Protocol

from gauntlet.evidence import PASSED, Code, Verdict


class Claim(Protocol):
    """What a miner signed about its update."""

    @property
    def run(self) -> str: ...
    @property
    def window(self) -> int: ...
    @property
    def hotkey(self) -> str: ...
    @property
    def parent(self) -> str: ...
    @property
    def slices(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def sync(self) -> tuple[float, ...]: ...


@dataclass(frozen=True, kw_only=True)
class Expected:
    run: str
    window: int
    hotkey: str
    max_slices: int
    max_size: int
    max_lag: int
    history: Sequence[tuple[str, tuple[float, ...]]]  # steps, newest first, with this hotkey's sync values


def check_commitment(committed_at: int | None, deadline: int) -> Verdict:
    if committed_at is None:
        return Verdict.against(Code.MISSED, f"no seal on chain by block {deadline}")
    if committed_at > deadline:
        return Verdict.against(
            Code.LATE, f"sealed in block {committed_at}; the deadline was block {deadline}"
        )
    return PASSED


def check_claim(claim: Claim, expected: Expected) -> Verdict:
    if claim.hotkey != expected.hotkey:
        return Verdict.against(Code.COPIED, f"the update is signed by another hotkey, {claim.hotkey}")
    if (claim.run, claim.window) != (expected.run, expected.window):
        return Verdict.against(
            Code.COPIED, f"the update is from window {claim.window} of run {claim.run[:16]}"
        )
    if not 1 <= claim.slices <= expected.max_slices:
        limit = expected.max_slices
        return Verdict.against(Code.MALFORMED, f"claims {claim.slices} slices; the run allows 1 to {limit}")
    if claim.size > expected.max_size:
        limit = expected.max_size
        return Verdict.against(Code.MALFORMED, f"declares {claim.size} bytes; an update has at most {limit}")
    sync = dict(expected.history[: expected.max_lag + 1]).get(claim.parent)
    if sync is None:
        head = expected.history[0][0]
        return Verdict.against(Code.STALE, f"trained from step {claim.parent[:8]}; the head is {head[:8]}")
    if claim.sync != sync:
        return Verdict.against(
            Code.OUT_OF_SYNC, "its parameters are not those of its step; load a checkpoint"
        )
    return PASSED


def check_norm(norm: float, least: float, most: float) -> Verdict:
    """Made once a body is downloaded. Clipping and probing go by the field's median, which is no bound
    when a miner is alone in a window, or half of the gather set agrees to be tiny or huge.
    """
    if least <= norm <= most:
        return PASSED
    return Verdict.against(Code.OUT_OF_SCALE, f"its norm is {norm:.3g}, outside {least:.3g} to {most:.3g}")


def check_shape(magnitudes: Mapping[str, float], ratio: float, drift: float = 0.0) -> Verdict:
    """AdamW moves most tensors' values by about as much, so an update is its own yardstick.

    But a tensor that moves one way in every step piles up in error feedback, so values up to `drift` pass.
    """
    if not magnitudes:
        return PASSED
    name, usual = max(magnitudes, key=magnitudes.__getitem__), median_low(magnitudes.values())
    if magnitudes[name] <= max(ratio * usual, drift):
        return PASSED
    times = magnitudes[name] / usual
    return Verdict.against(Code.OUT_OF_SCALE, f"{name} is {times:.3g} times as large as its median tensor")
