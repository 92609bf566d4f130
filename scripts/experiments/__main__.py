"""Run the papers' comparisons, and write tables and plots. Run it again to go on after a stop."""

import argparse
import asyncio
import sys
from collections.abc import Sequence
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from gauntlet.schema import Frozen
from neurons.cli.folders import file_in_the_way
from neurons.common.errors import UserError
from neurons.common.files import replacing, write_whole
from neurons.training.devices import DeviceConfig
from scripts.experiments import plots, tables
from scripts.experiments.data import Data
from scripts.experiments.lab import Lab, Worker
from scripts.experiments.results import STUDIES, Results, gather
from scripts.experiments.scale import SCALES, Scale

VERSION = 1  # raise it when a trial's settings would give another result


class Setting(Frozen):
    version: int = VERSION
    scale: Scale
    data: str  # a digest


def claim(out: Path, setting: Setting) -> None:
    """So that one table never mixes two sets."""
    path = out / "setting.json"
    wanted = setting.model_dump_json(indent=1).encode()
    if not path.exists():
        write_whole(path, wanted)
    elif path.read_bytes() != wanted:
        raise UserError(
            f"{out} holds a set with other data, another scale or an older version; choose a new --out"
        )


def write(out: Path, results: Results) -> str:
    text = tables.markdown(results)
    write_whole(out / "tables.md", text.encode())
    write_whole(out / "trials.csv", tables.trials(results).encode())
    for name, figure in plots.figures(results):
        with replacing(out / f"{name}.png") as draft:
            figure.savefig(draft, format="png", metadata={"Software": None})
    return text


def run(worker: Worker, devices: Sequence[DeviceConfig], studies: Sequence[str]) -> str:
    if blocking := file_in_the_way(worker.out):
        raise UserError(f"--out must name a folder, and {blocking} is a file")
    data = Data.open(worker.source, worker.scale)
    worker.out.mkdir(parents=True, exist_ok=True)
    with FileLock(worker.out / ".lock", timeout=0):
        claim(worker.out, Setting(scale=worker.scale, data=data.digest))
        print(f"{worker.scale.tokens:,} tokens a trial, on {', '.join(map(str, devices))}", file=sys.stderr)
        with Lab.open([replace(worker, compute=compute) for compute in devices]) as lab:
            return write(worker.out, asyncio.run(gather(lab, worker.scale, studies)))


def default_devices(scale: Scale) -> list[str]:
    if scale.together == 1 and torch.cuda.is_available():
        return [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    if scale.together == 1:
        raise UserError(
            f"the {scale.name} scale needs GPUs, and torch sees none; `make cuda` installs its CUDA build"
        )
    return ["cpu"] * min(torch.get_num_threads(), 16)


def compute_on(device: str) -> DeviceConfig:
    try:
        return DeviceConfig.choose(device, "auto", trains=True)
    except UserError as error:  # it names the nodes' option
        raise UserError(str(error).replace("--device ", "--devices ")) from error


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.experiments", description=__doc__)
    parser.add_argument(
        "--scale", type=str.lower, choices=SCALES, default="small", help="512m is the paper's setting"
    )
    parser.add_argument(
        "--data",
        type=Path,
        help="text, or a folder from `gauntlet data prepare`; by default, Python's library",
    )
    parser.add_argument("--only", nargs="+", choices=STUDIES, default=STUDIES)
    parser.add_argument("--devices", nargs="+", help="a worker on each, as in: cpu cpu, or cuda:0 cuda:1")
    parser.add_argument("--out", type=Path, help="by default, runs/experiments-SCALE")
    args = parser.parse_args(argv)
    scale = SCALES[args.scale]
    out = (args.out or Path("runs", f"experiments-{args.scale}")).expanduser()
    try:
        devices = [*map(compute_on, args.devices or default_devices(scale))]
        print(run(Worker(out, scale, args.data and args.data.expanduser(), devices[0]), devices, args.only))
    except Timeout:
        parser.exit(2, f"error: another set is running in {out}\n")
    except (UserError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    except (KeyboardInterrupt, BrokenProcessPool) as stop:
        stopped = isinstance(stop, KeyboardInterrupt)
        cause = "Stopped" if stopped else "A worker was killed, perhaps for lack of memory"
        print(f"{cause}. Finished trials are in {out}; the same command goes on from them.", file=sys.stderr)
        return 130 if stopped else 1
    print(f"Tables, plots and every trial are in {out}", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
