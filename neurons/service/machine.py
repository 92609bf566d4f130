"""The checks of the machine itself: its device, disk, memory, speed and link."""

import os
import shutil
import subprocess
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from neurons.errors import Caution, UserError
from neurons.protocol.manifest import Manifest
from neurons.protocol.windows import FINALITY_BLOCKS
from neurons.service import pace
from neurons.service.checks import Check
from neurons.service.station import Station
from neurons.training import model
from neurons.training.footprint import Footprint, size

CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
SAMPLE_BYTES = 2**20, 32 * 2**20  # the least and the most that the link is tried with
LINK_TIMEOUT_S = 60.0


def device(station: Station, role: str) -> str:
    compute = station.compute(trains=role == "miner")
    if torch.version.cuda is None and _has_gpu():
        raise Caution(
            "this machine has an NVIDIA GPU, but torch is built for CPUs alone; "
            "install the CUDA build: make cuda"
        )
    return str(compute)


def disk(station: Station, role: str) -> str:
    folder = station.folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        free = shutil.disk_usage(folder).free
        held = sum(path.stat().st_size for path in folder.rglob("*.safetensors"))
    except OSError as error:
        raise UserError(f"cannot write in {folder}: {error.strerror}; choose another --state-dir") from error
    needed = _footprint(station.run.manifest).disk_bytes(role == "miner")
    needed = needed * station.ranks.local_size // station.ranks.size - held
    if free < needed:
        raise UserError(
            f"{folder} has {size(free)} free, and needs {size(needed)}; "
            "make room, or choose another --state-dir"
        )
    return f"{size(free)} free in {folder}"


def memory(station: Station, role: str) -> str:
    """A sure shortfall fails. Activations are only estimated, so a shortfall for them warns."""
    manifest, trains = station.run.manifest, role == "miner"
    footprint, compute = _footprint(manifest), station.compute(trains)
    tokens, gpu = station.micro_batch(station.run) * manifest.data.sequence_length, compute.device != "cpu"
    ranks, here = station.ranks.size, station.ranks.local_size
    host = here * footprint.host_bytes(trains, manifest.policy.scored, gpu, ranks)
    least, usual = (
        footprint.device_bytes(
            trains, count, compute.bf16, ranks, gpu and compute.error_on_host, compute.checkpointed
        )
        for count in (0, tokens)
    )
    pools = [("memory", _host_memory(), host + here * least, host + here * usual)]
    if gpu:
        total = torch.cuda.get_device_properties(compute.device).total_memory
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


def speed(station: Station, role: str) -> str:
    manifest, block_time_s = station.run.manifest, station.chain.block_time_s
    compute = station.compute(trains=role == "miner")
    network = model.build(manifest.model, compute.device)
    sequence_s = pace.measure(network, manifest, station.micro_batch(station.run), compute)
    if role == "miner":
        sequence_s += pace.of_muon(network, manifest, compute)
        takes, has = manifest.inner.slice_sequences * sequence_s, pace.training_s(manifest, block_time_s)
        found = f"one slice takes about {takes:,.1f} s of the {has:,.0f} s that there are"
        if takes > has:
            raise UserError(f"{found}, so most of its pay would be lost; use a faster --device")
        return f"{found}; --slices auto would take {pace.slices(manifest, block_time_s, sequence_s)}"
    screen_s = manifest.policy.sample * sequence_s
    if screen_s > (has := _seconds(manifest.timing.propose_blocks, block_time_s) / 2):
        raise UserError(
            f"the screen takes about {screen_s:,.1f} s of the {has:,.0f} s for it; use a faster --device"
        )
    # Three forward passes over a sample cost about as much as one forward and back, and traces as much again.
    each_s = screen_s * (2 if manifest.policy.trace_method else 1)
    takes, has = manifest.policy.scored * each_s, pace.training_s(manifest, block_time_s)
    found = f"scoring {manifest.policy.scored} miners takes about {takes:,.1f} s of {has:,.0f} s"
    if takes > has:
        raise Caution(f"{found}, so fewer will be scored; use a faster --device")
    return found


def link(station: Station, role: str) -> str:
    """To and from our own bucket, which stands in for the others'."""
    manifest, block_time_s, store = station.run.manifest, station.chain.block_time_s, station.bucket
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


def _footprint(manifest: Manifest) -> Footprint:
    return Footprint.of(manifest.model, manifest.outer.k, manifest.outer.gathered, manifest.inner.optimizer)


def _seconds(phase_blocks: int, block_time_s: float) -> float:
    return (phase_blocks - FINALITY_BLOCKS) * block_time_s


def _mbps(bytes_per_s: float) -> str:
    return f"{bytes_per_s * 8 / 1e6:,.1f} Mbps"


def _has_gpu() -> bool:
    with suppress(OSError, subprocess.SubprocessError):
        return (
            b"GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10, check=True).stdout
        )
    return False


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
SLOW = Check("speed", speed, ("memory",)), Check("link", link, ("bucket", "manifest"))
