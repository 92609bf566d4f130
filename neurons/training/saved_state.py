"""Reading the file in which earlier releases kept a miner's optimizer and error feedback, as safetensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors
import torch

from gauntlet.schema import Count, Digest, Hotkey
from neurons.common.errors import FormatError
from neurons.protocol.documents import Document
from neurons.protocol.manifest import OptimizerName
from neurons.protocol.uploads import Upload
from neurons.training.optimizers import Shape
from neurons.training.trainer import Trainer

STATE = "miner.safetensors"
LABEL = "gauntlet"
UPLOAD = "upload"  # a tensor of versions 1 and 2


class Label(Document):
    KIND = "miner"
    VERSION = 3  # version 2 added Muon's momentum; version 3 names the window, and holds no upload
    MAX_BYTES = 4096

    run: Digest
    hotkey: Hotkey
    optimizer: OptimizerName = "adamw"
    window: Count | None = None  # the last one that was trained
    sealed: Digest | None = None  # the header of the upload that a file of version 1 or 2 holds


@dataclass(frozen=True)
class SavedState:
    """What a file held besides the tensors."""

    windows: tuple[int, ...]  # after which it was written: none if unknown, and several if ranks differ
    upload: Upload | None


def load(path: Path, run: str, hotkey: str, trainer: Trainer) -> SavedState:
    """Raises FormatError, and then changes nothing."""
    expected = trainer.state_shapes()
    try:
        with safetensors.safe_open(path, "pt") as file:
            label = Label.decode((file.metadata() or {}).get(LABEL, "").encode())
            if (label.run, label.hotkey) != (run, hotkey):
                raise FormatError(f"it is of {label.hotkey} in run {label.run[:16]}")
            names = file.keys()
            for name in names:
                stored = file.get_slice(name)
                _require_fit(name, stored.get_dtype(), stored.get_shape(), expected)
            tensors = {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, OSError) as error:
        raise FormatError(f"it cannot be read: {error}") from error
    data = tensors.pop(UPLOAD, torch.empty(0, dtype=torch.uint8)).numpy().tobytes()
    upload = Upload.decode(data, label.sealed) if label.sealed else None
    try:
        trainer.restore(tensors)
    except ValueError as error:
        raise FormatError(str(error)) from error
    window = upload.header.doc.window if upload else label.window
    return SavedState(windows=() if window is None else (window,), upload=upload)


def _require_fit(name: str, dtype: str, shape: list[int], expected: Mapping[str, Shape]) -> None:
    """This comes before torch sees the tensor, since torch has many ways to fail on an odd one."""
    if name == UPLOAD:
        fits = dtype == "U8" and len(shape) == 1
    else:
        fits = dtype == "F32" and tuple(shape) == expected.get(name)
    if not fits:
        raise FormatError(f"its tensor {name!a:.80} does not fit the model")
