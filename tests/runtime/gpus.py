"""A machine whose GPU torch cannot use."""

import os

import torch

SMI = """#!/bin/sh
case "$1" in
  -L) echo "GPU 0: NVIDIA A100-SXM4-80GB (UUID: GPU-00000000)" ;;
  *) echo "{driver}" ;;
esac
"""


def fake_gpu(monkeypatch, folder, cuda="13.0", driver="535.183.01", says=None):
    """Puts an nvidia-smi on the PATH. With `says`, that prints only this, and fails."""
    program = folder / "bin" / "nvidia-smi"
    program.parent.mkdir(exist_ok=True)
    program.write_text(f'#!/bin/sh\necho "{says}"\nexit 9\n' if says else SMI.format(driver=driver))
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("neurons.training.gpus.PCI_DEVICES", folder / "pci")
