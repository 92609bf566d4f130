"""What a miner keeps across a restart: its optimizer, its error feedback, and an upload not yet revealed.

It is one safetensors file. The model is not in it, since that comes from the validators' checkpoints.
"""

from contextlib import suppress
from pathlib import Path
from typing import Literal

import safetensors
import safetensors.torch
import torch

from gauntlet.evidence import Digest, Hotkey
from neurons.files import replacing
from neurons.protocol.documents import Document, FormatError, Grown
from neurons.protocol.uploads import Upload
from neurons.training.inner import ERROR, Trainer

STATE = "miner.safetensors"
LABEL = "gauntlet"
UPLOAD = "upload"


class Label(Document, Grown):
    KIND = "miner"
    VERSION = 2  # it adds Muon's momentum
    MAX_BYTES = 4096

    run: Digest
    hotkey: Hotkey
    sealed: Digest | None  # the header of the upload that the file holds
    optimizer: Literal["adamw", "muon"] = "adamw"

    @property
    def written_version(self) -> int:
        return 1 if self.optimizer == "adamw" else 2

    def unused(self) -> tuple[str, ...]:
        return ("optimizer",) if self.optimizer == "adamw" else ()


def save(path: Path, run: str, hotkey: str, trainer: Trainer, unsent: Upload | None) -> None:
    """Raises OSError, and then leaves the last file as it was."""
    tensors = {name: tensor.cpu() for name, tensor in trainer.state().items()}
    if unsent:
        tensors[UPLOAD] = torch.frombuffer(bytearray(unsent.encode()), dtype=torch.uint8)
    sealed = unsent.header.digest if unsent else None
    label = Label(run=run, hotkey=hotkey, sealed=sealed, optimizer=trainer.manifest.inner.optimizer)
    try:
        with replacing(path) as draft:
            safetensors.torch.save_file(tensors, draft, {LABEL: label.encode().decode()})
    except safetensors.SafetensorError as error:  # how it reports a full disk
        raise OSError(str(error)) from error


def load(path: Path, run: str, hotkey: str, trainer: Trainer) -> Upload | None:
    """Returns the upload, if there is one. Raises FormatError, and then changes nothing."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            label = Label.decode((file.metadata() or {}).get(LABEL, "").encode())
            if (label.run, label.hotkey) != (run, hotkey):
                raise FormatError(f"it is of {label.hotkey} in run {label.run[:16]}")
            names = file.keys()
            for name in names:
                stored = file.get_slice(name)
                _require_form(name, stored.get_dtype(), stored.get_shape(), trainer)
            tensors = {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, OSError) as error:
        raise FormatError(f"it cannot be read: {error}") from error
    data = tensors.pop(UPLOAD, torch.empty(0, dtype=torch.uint8)).numpy().tobytes()
    unsent = Upload.decode(data, label.sealed) if label.sealed else None
    try:
        trainer.restore(tensors)
    except ValueError as error:
        raise FormatError(str(error)) from error
    return unsent


class Saver:
    """A trainer's file, in a run's folder."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def path(self, folder: Path) -> Path:
        return folder / STATE

    def save(self, folder: Path, run: str, hotkey: str, unsent: Upload | None) -> None:
        save(self.path(folder), run, hotkey, self.trainer, unsent)

    def load(self, folder: Path, run: str, hotkey: str) -> Upload | None:
        return load(self.path(folder), run, hotkey, self.trainer)

    def forget(self, folder: Path) -> None:
        with suppress(OSError):
            self.path(folder).unlink()


def _require_form(name: str, dtype: str, shape: list[int], trainer: Trainer) -> None:
    """Before torch sees the tensor: it has many ways to fail on an odd one."""
    kind, _, parameter = name.partition("/")
    if name == UPLOAD:
        sound = dtype == "U8" and len(shape) == 1
    elif parameter in trainer.params:
        forms = {ERROR: tuple(trainer.compressor.error[parameter].shape), **trainer.moments(parameter)}
        sound = dtype == "F32" and tuple(shape) == forms.get(kind)
    else:
        sound = False
    if not sound:
        raise FormatError(f"its tensor {name!a:.80} does not fit the model")
