"""What running a miner or a validator adds to its loop: building it, tidying up, and putting it away."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from loguru import logger

from neurons.chain import Chain
from neurons.errors import UserError
from neurons.miner import Miner
from neurons.node import Node
from neurons.protocol.documents import FormatError, NewerFormat, Signer
from neurons.run import Run
from neurons.service import pace, retention
from neurons.storage import Bucket
from neurons.training import resume
from neurons.training.devices import CPU, Compute
from neurons.training.workshop import ALONE, Workshop

STATE = resume.STATE


@dataclass(frozen=True, kw_only=True)
class Means:
    key: Signer
    chain: Chain
    bucket: Bucket
    folder: Path  # for state on disk
    micro_batch: int = 16
    compute: Compute = CPU
    workshop: Workshop = ALONE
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

    def __init__(self, run: Run, means: Means, slices: int | None = None, kind: type[Miner] = Miner) -> None:
        most = run.manifest.data.max_slices
        if slices and slices > most:
            logger.warning("--slices is {}, but this run allows {}", slices, most)
        self.means, self.adapts = means, slices is None and most > 1
        # Passed only if it is needed, since a subclass may not take it.
        build = kind if means.workshop is ALONE else partial(kind, workshop=means.workshop)
        self.node = build(
            run,
            means.key,
            means.chain,
            means.bucket,
            slices=min(slices or 1, most),
            micro_batch=means.micro_batch,
            compute=means.compute,
        )
        self.saver = means.workshop.saver(self.node.trainer)
        self.path = self.saver.path(means.folder / "runs" / run.keys.run)
        self._saved_in = run.terms.at(means.chain.finalized()).number
        self._resume()
        if self.adapts:
            self._adapt(pace.of_trainer(self.node.trainer, means.workshop.ranks))

    def tidy(self) -> None:
        node = self.node
        if self.adapts and node.sequence_s:
            self._adapt(node.sequence_s)
        # In case of a kill. Not while an upload is due, since a large state takes a while to write.
        if (
            not node.unsent
            and node.window.number >= self._saved_in + node.manifest.agreement.checkpoint_steps
        ):
            self.close()
        if keep := self.means.keep_windows:
            retention.prune_miner(self.means.bucket, node.run.keys, node.window.number - keep)

    def close(self) -> None:
        node, self._saved_in = self.node, self.node.window.number
        try:
            self.saver.save(self.path.parent, node.run.id, node.hotkey, node.unsent)
        except OSError as error:
            logger.error("Could not save the optimizer to {}: {}", self.path, error.strerror or error)
            return
        logger.info("Saved the optimizer and error feedback")
        if node.unsent:
            reveal = node.run.terms.window(node.unsent.header.doc.window).reveal
            logger.warning(
                "An update is not yet revealed; to deliver it, start again before block {}", reveal
            )

    def leave(self) -> None:
        self.saver.forget(self.path.parent)

    def _resume(self) -> None:
        node = self.node
        if not self.path.exists():
            if other := next(self.path.parent.glob("miner*.safetensors"), None):
                logger.warning(
                    "Starting with a fresh optimizer, since {} is of another count of ranks", other
                )
            return
        try:
            node.unsent = self.saver.load(self.path.parent, node.run.id, node.hotkey)
        except NewerFormat as error:
            raise UserError(
                f"a later release wrote {self.path}; update Gauntlet, or remove the file"
            ) from error
        except FormatError as error:
            logger.warning("Starting with a fresh optimizer, since {} is unusable: {}", self.path, error)
        else:
            logger.info("Resumed the optimizer and error feedback from {}", self.path)

    def _adapt(self, sequence_s: float) -> None:
        node = self.node
        if (slices := pace.slices(node.manifest, node.chain.block_time_s, sequence_s)) != node.slices:
            logger.info("Taking {} slices of data, at {:.3g} s a sequence", slices, sequence_s)
            node.slices = slices
