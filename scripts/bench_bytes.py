"""The size of a miner's upload for the paper's 512M model, signed header and all. Part of `bench.py`."""

from collections.abc import Iterator

import torch

import sparseloco
from neurons.owner import config
from neurons.protocol.documents import sha256, sign
from neurons.protocol.uploads import PREFIX_BYTES, Header, Upload
from neurons.sandbox.subnet import throwaway_key
from neurons.training import model

TARGETS = {128: 17_210_000, 32: 5_450_000}  # the paper's messages, by k


def figures() -> Iterator[tuple[str, bool]]:
    """A line for each k, and whether it meets its target."""
    preset = config.load(None, "512m")
    spec = model.describe(preset.model.architecture, **preset.model.config or {})
    shapes = model.shapes(model.parameters(model.build(spec, "meta")))
    torch.manual_seed(0)
    deltas = {name: torch.randn(shape) for name, shape in shapes.items()}
    layout = sparseloco.Layout(shapes)
    for k, target in TARGETS.items():
        size = len(upload(sparseloco.Compressor(shapes, k).compress(deltas), preset.agreement.sync_values))
        most = PREFIX_BYTES + sparseloco.max_payload_bytes(layout, k)
        line = f"upload for {layout.sizes.sum():,} normal deltas at k={k}: {size:,} bytes (under {target:,})"
        yield f"{line}; for any deltas, at most {most:,}", size < target


def upload(payload: bytes, sync_values: int) -> bytes:
    key = throwaway_key(0, "miner")
    digest = sha256(payload)
    header = Header(
        run=digest,
        window=999,
        parent=digest,
        hotkey=key.ss58_address,
        slices=1,
        size=len(payload),
        payload=digest,
        sync=(0.0,) * sync_values,
    )
    return Upload(sign(header, key), payload).encode()
