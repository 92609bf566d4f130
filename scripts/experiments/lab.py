"""Runs jobs in worker processes, once each: a job whose result is on disk is not run again."""

import asyncio
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

import torch
from loguru import logger
from pydantic import BaseModel, ValidationError

from neurons.common.files import write_whole
from neurons.training.devices import DeviceConfig
from scripts.experiments import training
from scripts.experiments.data import Data
from scripts.experiments.network import Network
from scripts.experiments.scale import Scale
from scripts.experiments.trial import Outcome, Trial

Result = TypeVar("Result", bound=BaseModel)


@dataclass
class Worker:
    """What a worker process holds."""

    out: Path
    scale: Scale
    source: Path | None
    compute: DeviceConfig
    networks: dict[int, Network] = field(default_factory=dict)

    @cached_property
    def data(self) -> Data:
        return Data.open(self.source, self.scale)

    def network(self, trial: Trial) -> Network:
        """One for each size of model, since a network keeps its compiled kernels."""
        scale = self.scale.of(trial)
        if trial.wider not in self.networks:
            self.networks[trial.wider] = Network(scale, self.compute)
        self.networks[trial.wider].scale = scale
        return self.networks[trial.wider]


_worker: Worker


def _start(workers: "multiprocessing.queues.SimpleQueue[Worker]") -> None:
    global _worker
    _worker = workers.get()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    logger.remove()


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel])
    os._exit(1)


def _work(job: Callable[[Worker], BaseModel], path: Path) -> None:
    write_whole(path, job(_worker).model_dump_json().encode())
    path.with_suffix(".safetensors").unlink(missing_ok=True)


def _train(trial: Trial, worker: Worker) -> Outcome:
    return training.train(
        worker.network(trial), worker.data, trial, worker.out / "jobs" / f"{trial.key}.safetensors"
    )


class Lab:
    def __init__(self, out: Path, pool: ProcessPoolExecutor) -> None:
        self.out = out
        self.pool = pool
        self._jobs: dict[str, asyncio.Task[Any]] = {}

    @classmethod
    @contextmanager
    def open(cls, workers: Sequence[Worker]) -> Iterator["Lab"]:
        """Start a process for each worker."""
        # Otherwise glibc hands each step's tensors back to the kernel, and faults them in again.
        for name in ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"):
            os.environ.setdefault(name, str(2**30))
        context = multiprocessing.get_context("spawn")
        queue = context.SimpleQueue()
        for worker in workers:
            queue.put(worker)
        others = context.active_children()
        pool = ProcessPoolExecutor(len(workers), context, _start, (queue,))
        try:
            yield cls(workers[0].out, pool)
        finally:
            for process in set(context.active_children()).difference(others):
                process.kill()
            pool.shutdown(cancel_futures=True)

    async def train(self, trial: Trial) -> Outcome:
        return await self.once(trial.key, partial(_train, trial), Outcome)

    async def once(self, key: str, job: Callable[[Worker], Result], kind: type[Result]) -> Result:
        if key not in self._jobs:
            self._jobs[key] = asyncio.create_task(self._run(key, job, kind))
        result: Result = await self._jobs[key]
        return result

    async def _run(self, key: str, job: Callable[[Worker], Result], kind: type[Result]) -> Result:
        path = self.out / "jobs" / f"{key}.json"
        try:
            return kind.model_validate_json(path.read_bytes())
        except (FileNotFoundError, ValidationError):
            await asyncio.wrap_future(self.pool.submit(_work, job, path))
        result = kind.model_validate_json(path.read_bytes())
        done = 1 + sum(task.done() for task in self._jobs.values())
        print(f"{done:4}  {result}", file=sys.stderr, flush=True)
        return result
