"""Where a node computes, and in what precision. The shared parameters are fp32 whatever is chosen here."""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from neurons.common.errors import UserError
from neurons.training import gpus
from neurons.training.ranks import ONE, Ranks

PRECISIONS = ("auto", "fp32", "bf16")


@dataclass(frozen=True)
class DeviceConfig:
    device: str = "cpu"
    bf16: bool = False  # autocast
    checkpointed: bool = False  # activations are computed again in the backward pass
    compiled: bool = False
    error_on_host: bool = False  # a miner's error feedback

    @classmethod
    def choose(cls, device: str, precision: str, *, trains: bool, ranks: Ranks = ONE) -> "DeviceConfig":
        """`auto` is bf16 only for training on a GPU: a LossScore is finer than bf16 can show."""
        if precision not in PRECISIONS:
            raise UserError(f"--precision is {precision!r}; choose {', '.join(PRECISIONS)}")
        device = device.strip().lower()
        if device == "auto":
            device = _default_device()
        if not re.fullmatch("cpu|cuda(:[0-9]{1,3})?", device):
            raise UserError(f"--device is {device!r}; choose auto, cpu, cuda or cuda:N")
        if device == "cpu":
            return cls(device, precision == "bf16")
        if ranks.size > 1:
            if device != "cuda":
                raise UserError(
                    "under torchrun each rank takes its own GPU; use --device cuda, with no number"
                )
            device = f"cuda:{ranks.local_rank}"
        _require_gpu(device, int(device.partition(":")[2] or 0))
        if not trains:  # NVIDIA's libraries read this as they load, and it overrides what torch asks for
            os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
        with torch.cuda.device(device):
            supported = torch.cuda.is_bf16_supported(including_emulation=False)
        if precision == "bf16" and not supported:
            raise UserError(f"{device} has no bf16; use --precision fp32")
        return cls(device, precision == "bf16" or (precision == "auto" and trains and supported))

    def __str__(self) -> str:
        return f"{self.device} in {'bf16' if self.bf16 else 'fp32'}"

    def autocast(self) -> AbstractContextManager[object]:
        kind = torch.device(self.device).type
        return torch.autocast(kind, torch.bfloat16, enabled=self.bf16, cache_enabled=False)

    @contextmanager
    def explaining_memory(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"{self.device} ran out of memory; lower --micro-batch, or use --activation-checkpointing"
            ) from error


CPU = DeviceConfig()


def forbid_tf32() -> None:
    """Products of fp32 values keep all their bits. TF32 keeps 10 of 23, too few to show a LossScore."""
    backends: Any = torch.backends
    # Torch has an older and a newer set of switches, and raises if the two disagree.
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = False
    for operation in backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.conv, backends.mkldnn.rnn:
        operation.fp32_precision = "ieee"


def _default_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    if gpus.present():
        raise UserError(
            f"this machine has an NVIDIA GPU that torch cannot use: {gpus.why_unusable()}, "
            "or ask for the CPU with --device cpu"
        )
    return "cpu"


def _require_gpu(device: str, index: int) -> None:
    if not torch.cuda.is_available():
        raise UserError(f"--device is {device}, but {gpus.why_unusable()}, or use --device cpu")
    if index >= (count := torch.cuda.device_count()):
        raise UserError(
            f"--device is {device}, but torch sees {count} GPUs; check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
