"""What each preset asks of a machine. `gauntlet run presets`, the docs and min_compute.yml all use this."""

from dataclasses import dataclass

from neurons.owner import config, sizing
from neurons.protocol.manifest import least_sequences
from neurons.training import model
from neurons.training.memory_estimate import MemoryEstimate, default_micro_batch, size

COLUMNS = (
    "preset",
    "parameters",
    "payload",
    "blocks",
    "Mbps",
    "TFLOPS",
    "miner",
    "validator",
    "least tokens",
)


@dataclass(frozen=True, kw_only=True)
class RoleNeeds:
    device_bytes: int
    host_bytes: int
    disk_bytes: int


@dataclass(frozen=True, kw_only=True)
class Needs:
    name: str
    parameters: int
    payload_bytes: int
    window_blocks: int
    link_mbps: float
    tflops: float  # sustained, to train one slice in time
    least_tokens: int  # for a full subnet
    miner: RoleNeeds
    validator: RoleNeeds

    @classmethod
    def of(cls, name: str) -> "Needs":
        preset, room = config.load(None, name), sizing.ChainLimits()
        spec = model.describe(preset.model.architecture, **preset.model.config or {})
        footprint = MemoryEstimate.of(spec, preset.outer.k, preset.outer.gathered, preset.inner.optimizer)
        phases, length = sizing.phases(preset.timing, footprint, room), preset.data.sequence_length
        tokens, gpu = default_micro_batch(length) * length, name != "tiny"

        def role(trains: bool) -> RoleNeeds:
            return RoleNeeds(
                device_bytes=footprint.device_bytes(trains, tokens, bf16=trains and gpu),
                host_bytes=footprint.host_bytes(trains, preset.policy.scored, gpu),
                disk_bytes=footprint.disk_bytes(
                    trains, preset.policy.scored, preset.agreement.checkpoint_steps
                ),
            )

        operations = 6 * footprint.parameters * preset.inner.slice_sequences * length
        slices = room.max_uids * preset.data.max_slices
        return cls(
            name=name,
            parameters=footprint.parameters,
            payload_bytes=footprint.payload_bytes,
            window_blocks=phases.window_blocks,
            link_mbps=preset.timing.link_mbps,
            tflops=operations / (phases.training_blocks * room.block_time_s) / 1e12,
            least_tokens=least_sequences(slices, preset.inner, preset.policy.sample) * length,
            miner=role(trains=True),
            validator=role(trains=False),
        )

    def row(self) -> list[str]:
        return [
            self.name,
            f"{self.parameters / 1e6:,.1f}M",
            size(self.payload_bytes),
            str(self.window_blocks),
            f"{self.link_mbps:,.0f}",
            f"{self.tflops:,.0f}" if self.tflops >= 1 else "<1",
            size(self.miner.device_bytes),
            size(self.validator.device_bytes),
            f"{self.least_tokens / 1e6:,.1f}M",
        ]
