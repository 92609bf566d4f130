"""A miner's training on shards. Each rank has the moments and the error feedback of its own."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from neurons.common.errors import FormatError, NewerFormat
from neurons.protocol.manifest import Manifest
from neurons.training import saved_state
from neurons.training.distributed.calls import Crew, together
from neurons.training.distributed.muon import ShardedMuon
from neurons.training.distributed.network import Network
from neurons.training.model import Params
from neurons.training.trainer import Trainer
from sparseloco.sharded import ShardedCompressor, all_gather_bytes

Report = dict[str, Any]  # what one rank tells the others about its file


class ShardedTrainer(Trainer):
    def __init__(self, crew: Crew, network: Network, manifest: Manifest) -> None:
        self.crew, self.network = crew, network
        super().__init__(network.module, manifest, network.micro_batch, network.device_config)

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
    def pseudo_gradient(self, start: Mapping[str, Tensor]) -> Params:
        return super().pseudo_gradient(start)

    @together
    def compress(self, pseudo_gradient: Params, k: int) -> bytes:
        return super().compress(pseudo_gradient, k)

    @together
    def reset(self) -> None:
        super().reset()

    def _stepped(self) -> dict[str, nn.Parameter]:
        return {name: nn.Parameter(shard) for name, shard in self.network.params.items()}

    def _muon(self) -> ShardedMuon:
        inner = self.manifest.inner
        return ShardedMuon(
            self.network.shards, self.hidden, inner.momentum, inner.weight_decay, self.device_config
        )

    def _compressor(self, device: torch.device) -> ShardedCompressor:  # type: ignore[override]
        outer = self.manifest.outer
        return ShardedCompressor(self.network.shards, outer.k, outer.beta, device=device)

    def _clip_gradient(self) -> None:
        grads = [param.grad for param in self.stepped.values() if param.grad is not None]
        norm = self.network.summed(nn.utils.get_total_norm(grads).square()).sqrt()
        nn.utils.clip_grads_with_norm_(self.stepped.values(), self.manifest.inner.max_grad_norm, norm)


class ShardedSaver(saved_state.Saver):
    """A file for each rank, on that rank's own disk. They resume all together or not at all.

    A kill can leave some ranks a window behind. No rank's state depends on another's, so they resume too.
    """

    def __init__(self, crew: Crew, trainer: ShardedTrainer) -> None:
        super().__init__(trainer)
        self.crew = crew

    def path(self, folder: Path) -> Path:
        return folder / f"miner-{self.crew.rank}-of-{self.crew.size}.safetensors"

    def begin(self, folder: Path, run: str, hotkey: str, window: int | None) -> None:
        self._require_ranks()
        self._begin(folder, run, hotkey, window)

    def ended(self, timeout_s: float) -> bool:
        self._require_ranks()
        reports = self._ended(timeout_s)
        if not all(report["ended"] for report in reports):
            return False
        if fault := _first_fault(reports):
            raise OSError(fault)
        return True

    def load(self, folder: Path, run: str, hotkey: str) -> saved_state.SavedState | None:
        saved, reports = self._load(folder, run, hotkey)
        if all(report.get("missing") for report in reports):
            return None
        if fault := _first_fault(reports):
            self.trainer.reset()
            raise (NewerFormat if any(report.get("newer") for report in reports) else FormatError)(fault)
        assert saved
        return replace(saved, windows=tuple(sorted({n for report in reports for n in report["windows"]})))

    def forget(self, folder: Path) -> None:
        self._forget(folder)

    @together
    def _forget(self, folder: Path) -> None:
        super().forget(folder)

    @together
    def _begin(self, folder: Path, run: str, hotkey: str, window: int | None) -> None:
        super().begin(folder, run, hotkey, window)

    @together
    def _ended(self, timeout_s: float) -> list[Report]:
        try:
            return self._gather({"ended": super().ended(timeout_s)})
        except OSError as error:
            return self._gather({"ended": True, "fault": str(error.strerror or error)})

    @together
    def _load(
        self, folder: Path, run: str, hotkey: str
    ) -> tuple[saved_state.SavedState | None, list[Report]]:
        try:
            saved = super().load(folder, run, hotkey)
        except FormatError as error:
            return None, self._gather({"fault": str(error), "newer": isinstance(error, NewerFormat)})
        if saved is None:
            return None, self._gather({"fault": "there is no file", "missing": True})
        return saved, self._gather({"windows": saved.windows})

    def _gather(self, ours: Report) -> list[Report]:
        return [json.loads(data) for data in all_gather_bytes(json.dumps(ours).encode(), self.crew.group)]

    def _require_ranks(self) -> None:
        if self.crew.failed:
            raise OSError("a rank has failed")


def _first_fault(reports: list[Report]) -> str | None:
    faults = (
        f"on rank {rank}, {report['fault']}" for rank, report in enumerate(reports) if "fault" in report
    )
    return next(faults, None)
