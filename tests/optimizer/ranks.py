"""Runs a module's `check_*` functions on several ranks, in one launch, since starting ranks is the cost."""

import json
import multiprocessing
import traceback
import warnings
from datetime import timedelta
from importlib import import_module

import torch
import torch.distributed as dist


def checks(modules):
    return {
        f"{module}.{name}": check
        for module in modules
        for name, check in vars(import_module(f"tests.optimizer.{module}")).items()
        if name.startswith("check_")
    }


def launch(modules, size, folder):
    """For each rank, each check that it ran, with its traceback or None."""
    # The ranks fork from one fresh process, so that torch is imported once.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", *(f"tests.optimizer.{module}" for module in modules)])
    ranks = [context.Process(target=run, args=(modules, rank, size, folder)) for rank in range(size)]
    try:
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(300)
    finally:
        for process in ranks:
            if process.is_alive():
                process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]


def run(modules, rank, size, folder):
    torch.set_num_threads(1)
    warnings.simplefilter("error", UserWarning)
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=120))
    results = {}
    for name, check in checks(modules).items():
        try:
            check(rank, size)
            results[name] = None
        except BaseException:  # noqa: BLE001  pytest's own failures are not Exceptions
            results[name] = traceback.format_exc()
            break  # the ranks are out of step; leaving frees the others
    (folder / f"{rank}.json").write_text(json.dumps(results))
    if not any(results.values()):
        dist.barrier()
        dist.destroy_process_group()
