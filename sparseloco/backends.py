"""The choice between the reference, the CPU kernels and the Triton kernels."""

import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Literal, Protocol, get_args, runtime_checkable

import torch
from torch import Tensor

from sparseloco import kernels, reference
from sparseloco.layout import Ints, Layout, Segment
from sparseloco.wire import Coded, Floats, Frame

BackendName = Literal["auto", "fused", "triton", "reference"]
CPU = torch.device("cpu")


class Backend(Protocol):
    """The functions of `reference`, which documents them. `number` is a segment's place in its layout."""

    def within(self, delta: Tensor, limit: float) -> bool: ...
    def compress(self, error: Tensor, delta: Tensor, segment: Segment, k: int, beta: float) -> Coded: ...
    def survey(self, frame: Frame, layout: Layout) -> Ints: ...
    def decode(self, frame: Frame, number: int) -> tuple[Ints, Ints]: ...
    def aggregate(
        self,
        param: Tensor,
        segment: Segment,
        number: int,
        frames: Sequence[Frame],
        tables: Floats,
        scales: Floats,
    ) -> None: ...


@runtime_checkable
class Batched(Protocol):
    """A backend that also takes many segments at once, because a call costs it a launch or a wait."""

    def within_all(self, deltas: Sequence[Tensor], limit: float) -> list[bool]: ...
    def compress_all(
        self, error: Mapping[str, Tensor], delta: Mapping[str, Tensor], layout: Layout, k: int, beta: float
    ) -> list[Coded]: ...
    def aggregate_all(
        self,
        param: Tensor,
        layout: Layout,
        name: str,
        frames: Sequence[Frame],
        tables: Floats,
        scales: Floats,
    ) -> None: ...


class KernelFallbackWarning(RuntimeWarning):
    """The Triton kernels cannot be used on a device, so plain torch is: the same bits, but slower."""


_checking = threading.Lock()


def choose(name: BackendName, device: torch.device | None = None) -> Backend:
    """The backend for tensors on `device`. With none, the one that reads payloads on the host."""
    if name not in get_args(BackendName):
        raise ValueError(f"backend is {name!r}; choose 'auto', 'fused', 'triton' or 'reference'")
    if name == "reference":
        return reference
    if device is None or (device.type == "cpu" and name != "triton"):
        return kernels
    if name == "fused":
        raise ValueError(f"the fused kernels run on the CPU, not on {device}; use backend='auto'")
    if device.type == "cuda":
        return _triton(torch.device("cuda", torch.cuda.current_device()) if device.index is None else device)
    if name == "auto":
        return reference
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        return _triton(CPU)
    raise ValueError(f"the Triton kernels run on CUDA devices, not on {device}; use backend='auto'")


def _triton(device: torch.device) -> Backend:
    with _checking:
        return checked_triton(device)


@cache
def checked_triton(device: torch.device) -> Backend:
    """The Triton kernels if they give the reference's bits on this device, and otherwise the reference."""
    try:
        from sparseloco import cuda
        from sparseloco.cuda.check import check

        check(device)
    except Exception as error:  # noqa: BLE001 (Triton, its compilers and the driver raise all kinds)
        warnings.warn(
            f"using plain torch on {device}, which is slower, because the Triton kernels failed "
            f"their check: {type(error).__name__}: {error}",
            KernelFallbackWarning,
            stacklevel=5,
        )
        return reference
    return cuda
