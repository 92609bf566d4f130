"""Reading the file in which earlier releases kept a miner's optimizer and error feedback, as safetensors."""

from collections.abc import Mapping
from pathlib import Path

import safetensors

from gauntlet.schema import Count, Digest, Hotkey
from neurons.common.errors import FormatError
from neurons.protocol.documents import Document
from neurons.protocol.manifest import OptimizerName
from neurons.training.optimizers import Shape
from neurons.training.trainer import Trainer

STATE = "miner.safetensors"
OF_ANY_RANK = "miner*.safetensors"  # With several ranks, each had a file of its own.
LABEL = "gauntlet"
UPLOAD = "upload"  # Versions 1 and 2 hold an update, which is too old to send, since it names no states.


class Label(Document):
    KIND = "miner"
    VERSION = 3  # version 2 added Muon's momentum; version 3 names the window, and holds no upload
    MAX_BYTES = 4096

    run: Digest
    hotkey: Hotkey
    optimizer: OptimizerName = "adamw"
    window: Count | None = None  # the last one that was trained
    sealed: Digest | None = None  # the header of the upload that a file of version 1 or 2 holds


def load(path: Path, run: str, hotkey: str, trainer: Trainer) -> None:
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
            tensors = {name: file.get_tensor(name) for name in names if name != UPLOAD}
    except (safetensors.SafetensorError, OSError) as error:
        raise FormatError(f"it cannot be read: {error}") from error
    try:
        trainer.restore(tensors)
    except ValueError as error:
        raise FormatError(str(error)) from error


def _require_fit(name: str, dtype: str, shape: list[int], expected: Mapping[str, Shape]) -> None:
    """This comes before torch sees the tensor, since torch has many ways to fail on an odd one."""
    if name == UPLOAD:
        fits = dtype == "U8" and len(shape) == 1
    else:
        fits = dtype == "F32" and tuple(shape) == expected.get(name)
    if not fits:
        raise FormatError(f"its tensor {name!a:.80} does not fit the model")
