"""What running a miner or a validator adds to its loop: building it, tidying up, and putting it away."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from loguru import logger

from neurons.chain import Chain
from neurons.miner import Miner
from neurons.mining.state_folder import StateFolder
from neurons.node.base import Node
from neurons.protocol.documents import Signer
from neurons.protocol.run import Run
from neurons.storage import Bucket
from neurons.training import throughput
from neurons.training.devices import CPU, DeviceConfig
from neurons.training.factory import ONE_RANK, ModelFactory
from neurons.validation import retention


@dataclass(frozen=True, kw_only=True)
class NodeResources:
    key: Signer
    chain: Chain
    bucket: Bucket
    folder: Path  # for state on disk
    micro_batch: int = 16
    device_config: DeviceConfig = CPU
    factory: ModelFactory = ONE_RANK
    keep_windows: int = 0  # 0 keeps everything


class Role(Protocol):
    @property
    def node(self) -> Node: ...

    def tidy(self) -> None:
        """About once a window, while the node waits. May raise Outage."""

    def close(self) -> None:
        """The process is stopping, or the node is to be built again."""

    def leave(self) -> None:
        """The owner has moved on to another run. May raise Outage."""


class Mining:
    """With no `slices`, it takes as many as its speed allows, and looks again after every window."""

    def __init__(
        self, run: Run, means: NodeResources, slices: int | None = None, kind: type[Miner] = Miner
    ) -> None:
        most = run.manifest.data.max_slices
        if slices and slices > most:
            logger.warning("--slices is {}, but this run allows {}", slices, most)
        self.means, self.adapts = means, slices is None and most > 1
        # Passed only if it is needed, since a subclass may not take it.
        build = kind if means.factory is ONE_RANK else partial(kind, factory=means.factory)
        self.node = build(
            run,
            means.key,
            means.chain,
            means.bucket,
            slices=min(slices or 1, most),
            micro_batch=means.micro_batch,
            device_config=means.device_config,
        )
        saver = means.factory.saver(self.node.trainer)
        self.disk = StateFolder(means.folder / "runs" / run.paths.run, run.id, self.node.hotkey, saver)
        self.node.disk, self.node.unsent = self.disk, self.disk.resume()
        if self.adapts:
            self._adapt(throughput.of_trainer(self.node.trainer, means.factory.ranks))

    def tidy(self) -> None:
        node = self.node
        if self.adapts and node.sequence_s:
            self._adapt(node.sequence_s)
        if keep := self.means.keep_windows:
            retention.prune_miner(self.means.bucket, node.run.paths, node.window.number - keep)

    def close(self) -> None:
        node = self.node
        if node.unsent and self.disk.keep_update(node.unsent):  # again, in case the disk was full before
            reveal = node.run.manifests.window(node.unsent.header.doc.window).reveal
            logger.warning(
                "An update is not yet revealed; to deliver it, start again before block {}", reveal
            )
        self.disk.close(node.last_trained)

    def leave(self) -> None:
        self.disk.forget()

    def _adapt(self, sequence_s: float) -> None:
        node = self.node
        if (slices := throughput.slices(node.manifest, node.chain.block_time_s, sequence_s)) != node.slices:
            logger.info("Taking {} slices of data, at {:.3g} s a sequence", slices, sequence_s)
            node.slices = slices
