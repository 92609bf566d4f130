"""A miner's training on shards. Each rank has the moments and the error feedback of its own."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from neurons.crew.calls import Crew, together
from neurons.crew.muon import ShardedMuon
from neurons.crew.network import Network
from neurons.protocol.documents import FormatError, NewerFormat
from neurons.protocol.manifest import Manifest
from neurons.protocol.uploads import Upload
from neurons.training import resume
from neurons.training.inner import Trainer
from sparseloco.sharded import ShardedCompressor, all_gather_bytes

NEWER = "newer"


class ShardedTrainer(Trainer):
    def __init__(self, crew: Crew, network: Network, manifest: Manifest) -> None:
        self.crew, self.network = crew, network
        super().__init__(network.module, manifest, network.micro_batch, network.compute)

    @together
    def begin(self, start: Mapping[str, Tensor]) -> None:
        super().begin(start)

    @together
    def step(self, batch: Tensor, lr: float) -> float:
        return super().step(batch, lr)

    @together
    def backward(self, batch: Tensor) -> float:
        self.drop_gradient()
        loss = self.network.backward(batch)
        for name, grad in self.network.grads().items():
            self.stepped[name].grad = grad if grad.numel() or name in self.hidden else None
        return loss

    @together
    def drop_gradient(self) -> None:
        super().drop_gradient()

    @together
    def compress(self, start: Mapping[str, Tensor]) -> bytes:
        return super().compress(start)

    @together
    def adopt(self, manifest: Manifest) -> None:
        super().adopt(manifest)

    @together
    def reset(self) -> None:
        super().reset()

    def _stepped(self) -> dict[str, nn.Parameter]:
        return {name: nn.Parameter(shard) for name, shard in self.network.params.items()}

    def _muon(self) -> ShardedMuon:
        inner = self.manifest.inner
        return ShardedMuon(self.network.shards, self.hidden, inner.momentum, inner.weight_decay, self.compute)

    def _compressor(self, device: torch.device) -> ShardedCompressor:  # type: ignore[override]
        outer = self.manifest.outer
        return ShardedCompressor(self.network.shards, outer.k, outer.beta, device=device)

    def _clip_gradient(self) -> None:
        grads = [param.grad for param in self.stepped.values() if param.grad is not None]
        norm = self.network.summed(nn.utils.get_total_norm(grads).square()).sqrt()
        nn.utils.clip_grads_with_norm_(self.stepped.values(), self.manifest.inner.max_grad_norm, norm)


class ShardedSaver(resume.Saver):
    """A file for each rank, on that rank's own disk. They resume all together or not at all."""

    def __init__(self, crew: Crew, trainer: ShardedTrainer) -> None:
        super().__init__(trainer)
        self.crew = crew
        self._unsent: Upload | None = None  # on its way to or from rank 0's file

    def path(self, folder: Path) -> Path:
        return folder / f"miner-{self.crew.rank}-of-{self.crew.size}.safetensors"

    def save(self, folder: Path, run: str, hotkey: str, unsent: Upload | None) -> None:
        if self.crew.failed:
            raise OSError("a rank has failed")
        self._unsent = unsent
        if fault := self._save(folder, run, hotkey):
            raise OSError(fault)

    def load(self, folder: Path, run: str, hotkey: str) -> Upload | None:
        if fault := self._load(folder, run, hotkey):
            raise (NewerFormat if fault.endswith(NEWER) else FormatError)(fault)
        return self._unsent

    def forget(self, folder: Path) -> None:
        self._forget(folder)

    @together
    def _forget(self, folder: Path) -> None:
        super().forget(folder)

    @together
    def _save(self, folder: Path, run: str, hotkey: str) -> str:
        try:
            super().save(folder, run, hotkey, self._unsent)
        except OSError as error:
            return self._first_fault(str(error.strerror or error))
        return self._first_fault("")

    @together
    def _load(self, folder: Path, run: str, hotkey: str) -> str:
        fault = ""
        try:
            self._unsent = super().load(folder, run, hotkey)
        except FormatError as error:
            fault = NEWER if isinstance(error, NewerFormat) else str(error)
        if fault := self._first_fault(fault):
            self.trainer.reset()
        return fault

    def _first_fault(self, ours: str) -> str:
        faults = all_gather_bytes(ours.encode(), self.crew.group)
        return next((f"on rank {rank}, {fault.decode()}" for rank, fault in enumerate(faults) if fault), "")
