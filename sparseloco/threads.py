"""The threads in which a backend works on many segments."""

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import lru_cache
from itertools import count
from typing import TypeVar

import torch

from sparseloco.layout import SEGMENT, Layout

Item = TypeVar("Item")
Result = TypeVar("Result")


@lru_cache(1)
def _pool(pid: int) -> ThreadPoolExecutor:
    """It starts a thread only if none is idle. A fork has lost its threads, so it gets a new pool."""
    return ThreadPoolExecutor(sys.maxsize, "sparseloco")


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

    helpers = []
    with suppress(RuntimeError):  # Python starts none once its main thread has ended
        for _ in range(threads - 1):
            helpers.append(_pool(os.getpid()).submit(drain))
    try:
        drain()
    finally:
        wait(helpers)  # They may be writing to the caller's tensors.
    for helper in helpers:
        helper.result()
    return [results[turn] for turn in range(len(items))]


def each_segment(work: Callable[[int], Result], layout: Layout, device: torch.device) -> list[Result]:
    """`work` on the number of every segment."""
    # A new thread would not be on the caller's CUDA stream.
    values = int(layout.sizes.sum()) if device.type == "cpu" else 0
    return spread(work, range(len(layout.segments)), values)
