"""Whether a measured pace keeps up with a run, and which setting helps if it does not."""

import math

from neurons.common.errors import Caution, UserError
from neurons.owner.sizing import LONGEST_WINDOW_BLOCKS
from neurons.protocol.manifest import Manifest
from neurons.protocol.windows import FINALITY_BLOCKS
from neurons.training import throughput

SCREEN_SHARE = 0.5  # of the propose phase; the rest is for downloads
FASTER = "use a faster --device or more of them"


class TooSlow(UserError):
    """The node's main work cannot be done in time."""


def of_miner(manifest: Manifest, block_time_s: float, sequence_s: float, slices: int = 1) -> str:
    """What was found. Raises TooSlow or Caution."""
    takes, has = manifest.inner.slice_sequences * sequence_s, throughput.training_s(manifest, block_time_s)
    found = f"one slice takes about {takes:,.1f} s of the {has:,.0f} s that there are"
    if takes > has:
        remedy = _remedy(manifest, "train", (takes / throughput.FILLED - has) / block_time_s)
        raise TooSlow(f"{found}, so most of its pay would be lost; {remedy}")
    fitting = throughput.slices(manifest, block_time_s, sequence_s)
    if slices * takes > has:
        raise Caution(f"{found}, so {slices} slices would not be finished; use --slices {fitting}, or auto")
    return f"{found}; --slices auto would take {fitting}"


def of_validator(manifest: Manifest, block_time_s: float, sequence_s: float) -> str:
    """What was found. Raises TooSlow or Caution."""
    policy = manifest.policy
    screen_s = policy.sample * sequence_s
    has = SCREEN_SHARE * (manifest.timing.propose_blocks - FINALITY_BLOCKS) * block_time_s
    if screen_s > has:
        remedy = _remedy(manifest, "propose", (screen_s - has) / SCREEN_SHARE / block_time_s)
        raise TooSlow(
            f"the screen takes about {screen_s:,.1f} s of the {has:,.0f} s for it, "
            f"so no update may be gathered; {remedy}"
        )
    # Three forward passes over a sample cost about as much as one forward and back, and traces as much again.
    each_s = screen_s * (2 if policy.trace_method else 1)
    takes, has = policy.scored * each_s, throughput.training_s(manifest, block_time_s)
    found = f"scoring {policy.scored} miners takes about {takes:,.1f} s of {has:,.0f} s"
    if takes > has:
        remedy = _remedy(manifest, "train", (takes - has) / block_time_s)
        raise Caution(f"{found}, so fewer will be scored; {remedy}")
    return found


def _remedy(manifest: Manifest, phase: str, lacking_blocks: float) -> str:
    more = math.ceil(lacking_blocks)
    if manifest.timing.window_blocks + more > LONGEST_WINDOW_BLOCKS:
        return f"{FASTER}, since no --{phase}-blocks that the owner can set would be enough"
    blocks = getattr(manifest.timing, f"{phase}_blocks") + more
    return f"{FASTER}, or have the owner run `gauntlet run amend --{phase}-blocks {blocks}`"
