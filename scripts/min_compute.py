"""Print min_compute.yml, from the presets: python scripts/min_compute.py > min_compute.yml"""

import math
from importlib.metadata import version

import yaml

from neurons.owner.needs import Needs, RoleNeeds

HEADER = """\
# Made by scripts/min_compute.py. Memory, disk and bandwidth are estimates from the presets' shapes.
# The minimums are for 150m, the smallest preset that needs a GPU; the recommendations are for 1.2b.
# They count audits: a validator's second model and the states that it downloads, and a miner's states.
# A GPU is not required, as the tiny preset needs none.
# `gauntlet doctor` measures your machine against the actual run.
# Cores, clock speeds and IOPS are plain server figures: no preset depends on them.
"""
INSTALLED_GB = 10  # the environment, with the CUDA build of torch
HEADROOM = 1.25
GPUS = ("NVIDIA L40S", 48, 8.9), ("NVIDIA H100", 80, 9.0)  # with their GB and their compute capability


def gigabytes(count: int) -> int:
    return math.ceil(HEADROOM * count / 1e9)


def role(least: RoleNeeds, better: RoleNeeds) -> dict[str, object]:
    gpu, _, capability = next(each for each in GPUS if each[1] >= gigabytes(better.device_bytes))
    return {
        "cpu": {
            "min_cores": 2,
            "min_speed": 2.0,
            "recommended_cores": 8,
            "recommended_speed": 3.0,
            "architecture": "x86_64",
        },
        "gpu": {
            "required": False,
            "min_vram": gigabytes(least.device_bytes),
            "recommended_vram": gigabytes(better.device_bytes),
            "cuda_cores": 4096,
            "min_compute_capability": 8.0,  # the first with bf16
            "recommended_compute_capability": capability,
            "recommended_gpu": gpu,
        },
        "memory": {
            "min_ram": gigabytes(least.host_bytes),
            "min_swap": 0,
            "recommended_swap": 0,
            "ram_type": "DDR4",
        },
        "storage": {
            "min_space": INSTALLED_GB + gigabytes(least.disk_bytes),
            "recommended_space": INSTALLED_GB + gigabytes(better.disk_bytes),
            "type": "SSD",
            "min_iops": 1000,
            "recommended_iops": 5000,
        },
        "os": {"name": "Debian", "version": 12},
    }


def render() -> str:
    least = Needs.of("150m")
    better = Needs.of("1.2b")
    download = max(least.validator_link_mbps, HEADROOM * least.audits.validator_mbps)
    document = {
        "version": version("gauntlet-subnet"),
        "compute_spec": {
            "miner": role(least.miner, better.miner),
            "validator": role(least.validator, better.validator),
        },
        "network_spec": {"bandwidth": {"download": round(download), "upload": round(least.link_mbps)}},
    }
    return HEADER + yaml.safe_dump(document, sort_keys=False)


if __name__ == "__main__":
    print(render(), end="")
