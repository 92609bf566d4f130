# Made by scripts/min_compute.py. Memory, disk and bandwidth are estimates from the presets' shapes.
# The minimums are for 150m, the smallest preset that needs a GPU; the recommendations are for 1.2b.
# They count audits: a validator's second model and the states that it downloads, and a miner's states.
# A GPU is not required, as the tiny preset needs none.
# `gauntlet doctor` measures your machine against the actual run.
# Cores, clock speeds and IOPS are plain server figures: no preset depends on them.
version: 0.1.0
compute_spec:
  miner:
    cpu:
      min_cores: 2
      min_speed: 2.0
      recommended_cores: 8
      recommended_speed: 3.0
      architecture: x86_64
    gpu:
      required: false
      min_vram: 9
      recommended_vram: 45
      cuda_cores: 4096
      min_compute_capability: 8.0
      recommended_compute_capability: 8.9
      recommended_gpu: NVIDIA L40S
    memory:
      min_ram: 5
      min_swap: 0
      recommended_swap: 0
      ram_type: DDR4
    storage:
      min_space: 13
      recommended_space: 30
      type: SSD
      min_iops: 1000
      recommended_iops: 5000
    os:
      name: Debian
      version: 12
  validator:
    cpu:
      min_cores: 2
      min_speed: 2.0
      recommended_cores: 8
      recommended_speed: 3.0
      architecture: x86_64
    gpu:
      required: false
      min_vram: 11
      recommended_vram: 57
      cuda_cores: 4096
      min_compute_capability: 8.0
      recommended_compute_capability: 9.0
      recommended_gpu: NVIDIA H100
    memory:
      min_ram: 6
      min_swap: 0
      recommended_swap: 0
      ram_type: DDR4
    storage:
      min_space: 27
      recommended_space: 90
      type: SSD
      min_iops: 1000
      recommended_iops: 5000
    os:
      name: Debian
      version: 12
network_spec:
  bandwidth:
    download: 1000
    upload: 100
