"""Launches and copies. Only `wait` waits for the device, which in Triton's interpreter is the CPU."""

import threading
from contextlib import nullcontext
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from sparseloco.cuda.tiles import ALIGNMENT

# A fused multiply-add rounds once where the reference rounds twice. More stages would move loads earlier.
OPTIONS = {"enable_fp_fusion": False, "num_warps": 8, "num_stages": 1}

_launching = threading.Lock()  # the interpreter keeps a launch's state in globals


def launch(kernel: Any, programs: int, first: Tensor, *arguments: Tensor | int) -> None:
    # Triton launches on the current device, wherever the tensors are.
    with _launching, torch.cuda.device(first.device) if first.is_cuda else nullcontext():
        kernel[(programs,)](first, *arguments, **OPTIONS)


def aligned(cols: int, *tensors: Tensor) -> bool:
    numbers = [cols, *(len(tensor) for tensor in tensors), *(tensor.data_ptr() for tensor in tensors)]
    return all(number % ALIGNMENT.value == 0 for number in numbers)


def staging(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host memory that the device can copy from while the host goes on."""
    return torch.empty(size, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    source = torch.from_numpy(array.flatten())
    return staging(len(source), source.dtype, device).copy_(source).to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """A copy on the host, which may be read after `wait`."""
    return tensor.to("cpu", non_blocking=True)


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
