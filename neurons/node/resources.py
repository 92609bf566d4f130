"""What a driver gives a node to work with."""

from dataclasses import dataclass
from pathlib import Path

from neurons.chain import Chain
from neurons.common.background import THREADS, Background
from neurons.protocol.documents import Signer
from neurons.storage import Store
from neurons.training.devices import CPU, DeviceConfig
from neurons.training.factory import ONE_RANK, ModelFactory


@dataclass(frozen=True, kw_only=True)
class NodeResources:
    key: Signer
    chain: Chain
    store: Store
    state_dir: Path | None = None  # without one, only the bucket outlives the process
    background: Background = THREADS
    factory: ModelFactory = ONE_RANK
    device_config: DeviceConfig = CPU
    micro_batch: int = 16
    keep_windows: int = 0  # for which updates stay in the bucket; 0 keeps everything
    archives_audits: bool = False  # whether a validator copies the states that it audits into its bucket
