"""The blocks of a window in which a miner takes no inner step. It is arithmetic, and no measurement."""

from dataclasses import dataclass
from typing import Self

from neurons.consensus.prefetch import AT_ONCE
from neurons.owner.config import TimingTable
from neurons.owner.sizing import COMMITTING_BLOCKS, transfer_blocks
from neurons.protocol.windows import FINALITY_BLOCKS, MOMENTS_A_BLOCK, Phases
from neurons.training.memory_estimate import MemoryEstimate

# These speeds are assumed for each of a miner's devices, with its share of the host.
STEPPED_A_SECOND = 1e9  # parameters that it compresses, or applies a step to; two CPU cores do as many
HASHED_A_SECOND = 2e9  # bytes of θ; two CPU cores hash nearly half as many again
SAVED_A_SECOND = 1e9  # bytes of a state, which are rounded, copied to the host, hashed and written
DEVICES_A_HOST = 8  # The first host alone hashes and writes the state.
VOTING_BLOCKS = 1.0  # for the validators to check headers, screen, and read each other's proposals
READING_BLOCKS = 0.5  # for a miner to read the tally and the amendments
MOMENT = 1 / MOMENTS_A_BLOCK  # A node sees each event up to this much later.


@dataclass(frozen=True, kw_only=True)
class IdleBlocks:
    margin: float  # compressing; rounding, hashing and saving the state; committing
    exchange: float  # from the commit block until it has the signed step and its updates
    starting: float  # applying that step to θ_local, and downloading the data
    tally: float  # reading it, applying the step to θ, and hashing θ

    @classmethod
    def of(
        cls,
        estimate: MemoryEstimate,
        timing: TimingTable,
        phases: Phases,
        data_bytes: int,
        devices: int,
        block_time_s: float,
    ) -> Self:
        stepping = estimate.parameters / (STEPPED_A_SECOND * devices) / block_time_s
        hashing = estimate.model_bytes / (HASHED_A_SECOND * devices) / block_time_s
        return cls(
            margin=max(phases.margin_blocks, closing_s(estimate, devices) / block_time_s + COMMITTING_BLOCKS),
            exchange=_exchange(estimate, timing, phases, block_time_s),
            starting=stepping + transfer_blocks(data_bytes, timing.link_mbps, block_time_s),
            tally=READING_BLOCKS + stepping + hashing,
        )

    @property
    def total(self) -> float:
        return self.margin + self.exchange + self.starting + self.tally


def closing_s(estimate: MemoryEstimate, devices: int) -> float:
    """From a miner's last inner step until it can commit."""
    saving_s = estimate.rounded_bytes / (SAVED_A_SECOND * min(devices, DEVICES_A_HOST))
    return estimate.parameters / (STEPPED_A_SECOND * devices) + saving_s


def _exchange(estimate: MemoryEstimate, timing: TimingTable, phases: Phases, block_time_s: float) -> float:
    """Updates pass from the miners' buckets through a validator's mirror to the miner, a few at a time."""
    miner = transfer_blocks(estimate.payload_bytes, timing.link_mbps, block_time_s)
    validator = transfer_blocks(estimate.payload_bytes, timing.validator_mbps, block_time_s)
    gathered, at_once = estimate.gathered, min(AT_ONCE, estimate.gathered)
    found = FINALITY_BLOCKS + MOMENT + miner + MOMENT
    first_mirrored = found + 2 * at_once * validator
    all_mirrored = found + (gathered + at_once) * validator
    downloaded = MOMENT + max(first_mirrored + gathered * miner, all_mirrored + at_once * miner)
    checks_begin = phases.upload_blocks + FINALITY_BLOCKS + MOMENT
    signed = max(checks_begin, all_mirrored) + VOTING_BLOCKS
    return max(downloaded, signed + MOMENT)
