"""What a window costs at a link speed: bytes, memory and time. It is arithmetic, and no measurement."""

from dataclasses import dataclass
from functools import partial

from neurons.owner import config, sizing
from neurons.owner.config import RunConfig
from neurons.protocol.uploads import PREFIX_BYTES
from neurons.protocol.windows import Phases
from neurons.training import model
from neurons.training.memory_estimate import MemoryEstimate, default_micro_batch, size

DEVICE_BYTES = 80 * 10**9
MOST_DEVICES = 1024
TOKEN_BYTES = 4  # at most, in a shard
SAMPLES = 2  # of each miner that is scored: of this window's data, and of an earlier one's


@dataclass(frozen=True, kw_only=True)
class Role:
    up_bytes: int  # a window, at most
    down_bytes: int
    memory_bytes: int  # if it were on one device
    devices: int | None  # the fewest of DEVICE_BYTES; None if no number is enough
    activation_checkpointing: bool  # whether so few need it
    device_bytes: int  # on each of them
    host_bytes: int  # for each of them

    def hardware(self) -> str:
        if self.devices is None:
            return f"no number of {DEVICE_BYTES / 1e9:.0f} GB devices"
        option = " with --activation-checkpointing" * self.activation_checkpointing
        return f"{self.devices} x {DEVICE_BYTES / 1e9:.0f} GB{option}"


@dataclass(frozen=True, kw_only=True)
class Projection:
    link_mbps: float
    window_blocks: int
    fits: bool  # whether the window is within the chain's longest
    computing_share: float  # of the window, in which a miner may train
    best_computing_share: float  # if the train phase took all that the longest window leaves
    checkpoint_bytes: int  # that a validator uploads besides, every `checkpoint_steps` steps
    checkpoint_s: float
    miner: Role
    validator: Role

    @classmethod
    def of(
        cls, run: RunConfig, footprint: MemoryEstimate, phases: Phases, sequence_length: int, uids: int
    ) -> "Projection":
        upload, row = PREFIX_BYTES + footprint.payload_bytes, TOKEN_BYTES * sequence_length
        gathered, scored = min(run.outer.gathered, uids), min(run.policy.scored, uids)
        held = min(gathered + scored, uids) * upload  # the two sets may have nobody in common
        samples = (1 + SAMPLES * scored) * run.policy.sample * row
        role = partial(_role, footprint, default_micro_batch(sequence_length) * sequence_length, scored)
        idle_blocks = phases.window_blocks - phases.training_blocks
        return cls(
            link_mbps=run.timing.link_mbps,
            window_blocks=phases.window_blocks,
            fits=phases.window_blocks <= sizing.LONGEST_WINDOW_BLOCKS,
            computing_share=phases.training_blocks / phases.window_blocks,
            best_computing_share=max(1 - idle_blocks / sizing.LONGEST_WINDOW_BLOCKS, 0.0),
            checkpoint_bytes=footprint.model_bytes,
            checkpoint_s=8 * footprint.model_bytes / (run.timing.link_mbps * 1e6),
            miner=role(True, upload, gathered * upload + run.inner.slice_sequences * row),
            validator=role(False, held, held + uids * PREFIX_BYTES + samples),
        )

    @classmethod
    def of_preset(cls, name: str, link_mbps: float) -> "Projection":
        """On a new subnet that is full. Unlike `run create`, it takes a window that is too long."""
        run, room = config.load(None, name, {"timing": {"link_mbps": link_mbps}}), sizing.ChainLimits()
        spec = model.describe(run.model.architecture, **run.model.config or {})
        footprint, timing = (
            MemoryEstimate.of(spec, run.outer.k, run.outer.gathered, run.inner.optimizer),
            run.timing,
        )
        least = sizing.least_phases(footprint, link_mbps, room.block_time_s)
        # Unchecked, since a slow link can ask for a longer phase than a manifest holds.
        phases = Phases.model_construct(
            None, train_blocks=timing.train_blocks, margin_blocks=timing.margin_blocks, **least
        )
        return cls.of(run, footprint, phases, run.data.sequence_length, room.max_uids)

    def row(self) -> list[str]:
        """Under COLUMNS."""
        return [
            f"{self.link_mbps:,g}",
            f"{self.window_blocks}{f', over {sizing.LONGEST_WINDOW_BLOCKS}' * (not self.fits)}",
            f"{self.computing_share:.0%}" if self.fits else "cannot run",
            f"{self.best_computing_share:.0%}",
            *(f"{size(r.up_bytes)} / {size(r.down_bytes)}" for r in (self.miner, self.validator)),
            f"{self.checkpoint_s:,.0f} s",
        ]


COLUMNS = ("Mbps", "blocks", "computing", "at best", "miner up / down", "validator up / down", "checkpoint")


def _role(footprint: MemoryEstimate, tokens: int, scored: int, trains: bool, up: int, down: int) -> Role:
    # As `--precision auto` chooses on a GPU.
    on_each = partial(footprint.device_bytes, trains, tokens, trains)
    ways = ((ranks, again) for ranks in range(1, MOST_DEVICES + 1) for again in (False, True))
    devices, checkpointed = next(
        ((ranks, again) for ranks, again in ways if on_each(ranks, checkpointed=again) <= DEVICE_BYTES),
        (None, True),
    )
    return Role(
        up_bytes=up,
        down_bytes=down,
        memory_bytes=on_each(),
        devices=devices,
        activation_checkpointing=checkpointed,
        device_bytes=on_each(devices or MOST_DEVICES, checkpointed=checkpointed),
        host_bytes=footprint.host_bytes(trains, scored, gpu=True, ranks=devices or MOST_DEVICES),
    )
