"""Runs modules' `check_*` functions on several ranks, all in one launch, since starting ranks is the cost."""

import json
import multiprocessing
import os
import runpy
import sys
import traceback
import warnings
from contextlib import redirect_stdout
from datetime import timedelta
from importlib import import_module
from pathlib import Path

import torch.distributed as dist


def launch(target, size, *args):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "tests.sparseloco.inputs", "tests.sparseloco.warm"])
    ranks = [context.Process(target=_enter, args=(target, rank, size, *args)) for rank in range(size)]
    try:
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(180)
    finally:
        for process in ranks:
            if process.is_alive():
                process.kill()


def _enter(target, *args):
    import_module("tests.sparseloco.warm")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    target(*args)


def checks(modules):
    return {
        f"{module}.{name}": check
        for module in modules
        for name, check in vars(import_module(f"tests.sparseloco.{module}")).items()
        if name.startswith("check_")
    }


def run_checks(modules, size, folder):
    """For each rank, each check that it ran, with its traceback or None."""
    launch(_run_checks, size, modules, folder)
    reports = [folder / f"{rank}.json" for rank in range(size)]
    return [json.loads(report.read_text()) if report.exists() else {} for report in reports]


def _run_checks(rank, size, modules, folder):
    warnings.simplefilter("error", UserWarning)
    warnings.simplefilter("error", RuntimeWarning)
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=60))
    results = {}
    for name, check in checks(modules).items():
        try:
            check(rank, size)
            results[name] = None
        except BaseException:  # noqa: BLE001  pytest's own failures are not Exceptions
            results[name] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(results))
        if results[name]:
            return  # the ranks are out of step, and leaving frees the others
    dist.barrier()
    dist.destroy_process_group()


def run_example(rank, size, port, folder):
    """With the variables that torchrun sets; torchrun itself would import torch three more times."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    with (folder / f"{rank}.txt").open("w") as out, redirect_stdout(out):
        runpy.run_path(str(Path(__file__).parents[2] / "examples/diloco.py"), run_name="__main__")
