"""What each preset asks of a machine. `gauntlet run presets` and min_compute.yml use this."""

from dataclasses import dataclass

from neurons.owner import config, sizing
from neurons.owner.projection import preset_estimate
from neurons.protocol.manifest import least_sequences
from neurons.training.memory_estimate import default_micro_batch, size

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
        preset = config.load(None, name)
        limits = sizing.ChainLimits()
        estimate = preset_estimate(preset)
        phases = sizing.phases(preset.timing, estimate, limits)
        length = preset.data.sequence_length
        tokens = default_micro_batch(length) * length
        gpu = name != "tiny"

        def role(trains: bool) -> RoleNeeds:
            return RoleNeeds(
                device_bytes=estimate.device_bytes(trains, tokens, bf16=trains and gpu),
                host_bytes=estimate.host_bytes(trains, preset.policy.scored, gpu),
                disk_bytes=estimate.disk_bytes(
                    trains, preset.policy.scored, preset.agreement.checkpoint_steps
                ),
            )

        operations = 6 * estimate.parameters * preset.inner.slice_sequences * length
        slices = limits.max_uids * preset.data.max_slices
        return cls(
            name=name,
            parameters=estimate.parameters,
            payload_bytes=estimate.payload_bytes,
            window_blocks=phases.window_blocks,
            link_mbps=preset.timing.link_mbps,
            tflops=operations / (phases.training_blocks * limits.block_time_s) / 1e12,
            least_tokens=least_sequences(slices, preset.inner, preset.policy.sample) * length,
            miner=role(trains=True),
            validator=role(trains=False),
        )

    def row(self) -> list[str]:
        """The cells under COLUMNS."""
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
