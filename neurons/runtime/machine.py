"""The checks of the machine itself: its device, disk, memory, speed and link."""

import os
import shutil
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from neurons.common.errors import Caution, UserError
from neurons.protocol.manifest import Manifest
from neurons.protocol.windows import FINALITY_BLOCKS
from neurons.runtime import speed
from neurons.runtime.checks import Check
from neurons.runtime.context import NodeContext
from neurons.training import gpus, throughput
from neurons.training.dataset import Dataset
from neurons.training.factory import ONE_RANK
from neurons.training.memory_estimate import MemoryEstimate, size

CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
SAMPLE_BYTES = 2**20, 32 * 2**20  # the least and the most that the link is tried with
LINK_TIMEOUT_S = 60.0
HELD_SUFFIXES = ".safetensors", ".upload"  # of the files that the estimate of the disk counts


def device(context: NodeContext, role: str) -> str:
    device_config = context.device_config(trains=role == "miner")
    if device_config.device != "cpu":
        gpus.try_out(device_config.device)
    elif not torch.cuda.is_available() and gpus.present():
        raise Caution(f"this machine has an NVIDIA GPU that torch cannot use: {gpus.why_unusable()}")
    return str(device_config)


def disk(context: NodeContext, role: str) -> str:
    folder = context.folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        free = shutil.disk_usage(folder).free
    except OSError as error:
        raise UserError(f"cannot write in {folder}: {error.strerror}; choose another --state-dir") from error
    manifest, trains = context.run.manifest, role == "miner"
    needed = _footprint(manifest).disk_bytes(
        trains, manifest.policy.scored, manifest.agreement.checkpoint_steps
    )
    if trains:  # each rank saves its own share; all of a validator's files are on rank 0's machine
        needed = needed * context.ranks.local_size // context.ranks.size
    needed -= _held_bytes(folder / "runs" / context.run.paths.run)
    if free < needed:
        raise UserError(
            f"{folder} has {size(free)} free, and needs {size(needed)}; "
            "make room, or choose another --state-dir"
        )
    return f"{size(free)} free in {folder}"


def memory(context: NodeContext, role: str) -> str:
    """A sure shortfall fails. Activations are only estimated, so a shortfall for them warns."""
    manifest, trains = context.run.manifest, role == "miner"
    footprint, device_config = _footprint(manifest), context.device_config(trains)
    tokens, gpu = (
        context.micro_batch(context.run) * manifest.data.sequence_length,
        device_config.device != "cpu",
    )
    ranks, here = context.ranks.size, context.ranks.local_size
    host = here * footprint.host_bytes(trains, manifest.policy.scored, gpu, ranks)
    least, usual = (
        footprint.device_bytes(
            trains,
            count,
            device_config.bf16,
            ranks,
            gpu and device_config.error_on_host,
            device_config.checkpointed,
        )
        for count in (0, tokens)
    )
    pools = [("memory", _host_memory(), host + here * least, host + here * usual)]
    if gpu:
        total = torch.cuda.get_device_properties(device_config.device).total_memory
        pools = [("GPU memory", total, least, usual), ("memory", _host_memory(), host, host)]
    for name, has, least, _ in pools:
        if has < least:
            raise UserError(
                f"the run needs at least {size(least)} of {name}, and there is {size(has)}; "
                "use a larger machine, or more devices with torchrun"
            )
    for name, has, _, usual in pools:
        if has < usual:
            raise Caution(f"about {size(usual)} of {name} is needed, of {size(has)}; lower --micro-batch")
    return ", ".join(f"needs about {size(usual)} of {size(has)} {name}" for name, has, _, usual in pools)


def keeping_up(context: NodeContext, role: str) -> str:
    """For `doctor`. A node times the model that it has built, in `rehearsal`."""
    run, block_time_s = context.run, context.chain.block_time_s
    manifest, micro_batch, device_config = (
        run.manifest,
        context.micro_batch(run),
        context.device_config(role == "miner"),
    )
    with device_config.explaining_memory():
        if role == "miner":
            trainer, _ = ONE_RANK.for_miner(manifest, micro_batch, device_config)
            return speed.of_miner(manifest, block_time_s, throughput.of_trainer(trainer))
        evaluator, _ = ONE_RANK.for_validator(
            manifest, Dataset.of(run, context.finder.store), micro_batch, device_config
        )
        return speed.of_validator(manifest, block_time_s, throughput.of_evaluator(evaluator, manifest))


def link(context: NodeContext, role: str) -> str:
    """To and from our own bucket, which stands in for the others'."""
    manifest, block_time_s, store = context.run.manifest, context.chain.block_time_s, context.bucket
    footprint, timing = _footprint(manifest), manifest.timing
    payload, gathered = footprint.payload_bytes, footprint.gathered * footprint.payload_bytes
    key, data = f"probe-{uuid.uuid4().hex}", os.urandom(min(max(gathered, SAMPLE_BYTES[0]), SAMPLE_BYTES[1]))
    try:
        began = time.monotonic()
        store.write(key, data)
        written = time.monotonic()
        store.read(store.address, key, limit=len(data), timeout_s=LINK_TIMEOUT_S)
        up, down = len(data) / (written - began), len(data) / (time.monotonic() - written)
    finally:
        store.delete([key])
    sends, blocks = (payload, timing.upload_blocks) if role == "miner" else (gathered, timing.propose_blocks)
    need_up = sends / _seconds(blocks, block_time_s)
    need_down = gathered / (timing.propose_blocks * block_time_s / 4)  # a download's deadline
    found = (
        f"{_mbps(up)} up and {_mbps(down)} down, where the run needs {_mbps(need_up)} and {_mbps(need_down)}"
    )
    if up < need_up or down < need_down:
        raise UserError(f"{found}; use a faster link, or a nearer bucket")
    return found


def _footprint(manifest: Manifest) -> MemoryEstimate:
    return MemoryEstimate.of(
        manifest.model, manifest.outer.k, manifest.outer.gathered, manifest.inner.optimizer
    )


def _seconds(phase_blocks: int, block_time_s: float) -> float:
    return (phase_blocks - FINALITY_BLOCKS) * block_time_s


def _mbps(bytes_per_s: float) -> str:
    return f"{bytes_per_s * 8 / 1e6:,.1f} Mbps"


def _held_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            if name.endswith(HELD_SUFFIXES):
                with suppress(FileNotFoundError):  # a running node has just deleted it
                    total += Path(parent, name).stat().st_size
    return total


def _host_memory() -> int:
    total = int(psutil.virtual_memory().total)
    with suppress(OSError, ValueError):  # a container's limit, which reads "max" if there is none
        return min(total, int(CGROUP_LIMIT.read_text()))
    return total


QUICK = (
    Check("device", device),
    Check("disk", disk, ("wallet", "manifest")),
    Check("memory", memory, ("device", "manifest")),
)
SLOW = Check("speed", keeping_up, ("memory",)), Check("link", link, ("bucket", "manifest"))
