"""The choice between the reference and the kernels, and the threads that run either."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from typing import Literal, Protocol, TypeVar

import torch
from torch import Tensor

from sparseloco import kernels, reference
from sparseloco.layout import SEGMENT, Ints, Layout, Segment
from sparseloco.wire import Coded, Floats, Frame

BackendName = Literal["auto", "fused", "reference"]
CPU = torch.device("cpu")

Item = TypeVar("Item")
Result = TypeVar("Result")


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


def choose(name: BackendName, device: torch.device = CPU) -> Backend:
    if name not in ("auto", "fused", "reference"):
        raise ValueError(f"backend is {name!r}; choose 'auto', 'fused' or 'reference'")
    if name == "fused" and device.type != "cpu":
        raise ValueError(f"the fused kernels run on the CPU, not on {device}; use backend='auto'")
    if name == "reference" or device.type != "cpu":
        return reference
    return kernels


def spread(work: Callable[[Item], Result], items: Sequence[Item], values: int) -> list[Result]:
    """`work` on every item, in as many threads as torch uses, if `values` are enough to repay starting them.

    The threads are our own, around kernels that release the GIL. Numba's pools cannot follow
    `torch.set_num_threads` upwards, and each is unsafe either across a fork or between threads.
    """
    threads = min(torch.get_num_threads(), len(items), values // (2 * SEGMENT))
    if threads < 2:
        return [work(item) for item in items]
    results: dict[int, Result] = {}
    turns = count()

    def drain() -> None:
        while (turn := next(turns)) < len(items):
            results[turn] = work(items[turn])

    with ThreadPoolExecutor(threads - 1) as pool:
        helpers = []
        with suppress(RuntimeError):  # Python starts none once its main thread has ended
            for _ in range(threads - 1):
                helpers.append(pool.submit(drain))
        drain()
        for helper in helpers:
            helper.result()
    return [results[turn] for turn in range(len(items))]


def each_segment(work: Callable[[int], Result], layout: Layout, device: torch.device = CPU) -> list[Result]:
    """`work` on the number of every segment."""
    # A new thread would not be on the caller's CUDA stream.
    values = int(layout.sizes.sum()) if device.type == "cpu" else 0
    return spread(work, range(len(layout.segments)), values)
