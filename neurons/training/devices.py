"""Where a node computes, and in what precision. The shared parameters are fp32 whatever is chosen here."""

import re
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from neurons.errors import UserError
from neurons.ranks import ONE, Ranks

PRECISIONS = ("auto", "fp32", "bf16")


@dataclass(frozen=True)
class Compute:
    device: str = "cpu"
    bf16: bool = False  # autocast
    checkpointed: bool = False  # activations are computed again in the backward pass
    compiled: bool = False
    error_on_host: bool = False  # a miner's error feedback

    @classmethod
    def choose(cls, device: str, precision: str, *, trains: bool, ranks: Ranks = ONE) -> "Compute":
        """`auto` is bf16 only for training on a GPU: a validator's probe is finer than bf16 can show."""
        if precision not in PRECISIONS:
            raise UserError(f"--precision is {precision!r}; choose {', '.join(PRECISIONS)}")
        device = device.strip().lower()
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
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
        with torch.cuda.device(device):
            supported = torch.cuda.is_bf16_supported(including_emulation=False)
        if precision == "bf16" and not supported:
            raise UserError(f"{device} has no bf16; use --precision fp32")
        return cls(device, precision == "bf16" or (precision == "auto" and trains and supported))

    def __str__(self) -> str:
        return f"{self.device} in {'bf16' if self.bf16 else 'fp32'}"

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(torch.device(self.device).type, torch.bfloat16, enabled=self.bf16)


CPU = Compute()


def _require_gpu(device: str, index: int) -> None:
    if torch.version.cuda is None:
        raise UserError(
            f"--device is {device}, but this torch is built for CPUs alone; "
            "install the CUDA build with `make cuda`, or use --device cpu"
        )
    if index >= (count := torch.cuda.device_count()):
        raise UserError(
            f"--device is {device}, but torch sees {count} GPUs; check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
