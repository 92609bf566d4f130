"""The file that holds a miner's state: its optimizer and its error feedback.

It is one safetensors file. The model is not in it, since that comes from the validators' checkpoints.
"""

import json
import struct
from collections.abc import Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import safetensors
import torch
from torch import Tensor

from gauntlet.schema import Count, Digest, Hotkey
from neurons.common.errors import FormatError
from neurons.common.files import remove_drafts, replacing
from neurons.common.threads import in_background
from neurons.protocol.documents import Document
from neurons.protocol.uploads import Upload
from neurons.training.trainer import ERROR, Trainer

STATE = "miner.safetensors"
LABEL = "gauntlet"
UPLOAD = "upload"  # a tensor of versions 1 and 2


class Label(Document):
    KIND = "miner"
    VERSION = 3  # version 2 added Muon's momentum; version 3 names the window, and holds no upload
    MAX_BYTES = 4096

    run: Digest
    hotkey: Hotkey
    optimizer: Literal["adamw", "muon"] = "adamw"
    window: Count | None = None  # the last one that was trained
    sealed: Digest | None = None  # the header of the upload that a file of version 1 or 2 holds


@dataclass(frozen=True)
class SavedState:
    """What a file held besides the tensors."""

    windows: tuple[int, ...]  # after which it was written: none if unknown, and several if ranks differ
    upload: Upload | None


def load(path: Path, run: str, hotkey: str, trainer: Trainer) -> SavedState:
    """Raises FormatError, and then changes nothing."""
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
    upload = Upload.decode(data, label.sealed) if label.sealed else None
    try:
        trainer.restore(tensors)
    except ValueError as error:
        raise FormatError(str(error)) from error
    window = upload.header.doc.window if upload else label.window
    return SavedState(windows=() if window is None else (window,), upload=upload)


def save(path: Path, run: str, hotkey: str, trainer: Trainer, window: int | None) -> None:
    """Raises OSError, and then leaves the last file as it was."""
    label = Label(run=run, hotkey=hotkey, optimizer=trainer.manifest.inner.optimizer, window=window)
    tensors = dict(sorted(trainer.state().items()))
    # One tensor at a time. The library's writer needs all of them on the host at once.
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(_header(label, tensors))
        for tensor in tensors.values():
            file.write(tensor.to("cpu", torch.float32).reshape(-1).contiguous().numpy().data)


class Saver:
    """A trainer's file, in a run's folder. It is written in a thread, while the miner waits for the chain."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self._writing: Future[None] | None = None

    def path(self, folder: Path) -> Path:
        return folder / STATE

    def begin(self, folder: Path, run: str, hotkey: str, window: int | None) -> None:
        """The trainer must not train until `ended` says so."""
        self._writing = in_background(partial(save, self.path(folder), run, hotkey, self.trainer, window))

    def ended(self, timeout_s: float) -> bool:
        """Whether the last write has ended, after waiting this long at most. Raises OSError if it failed."""
        if self._writing is None:
            return True
        if not wait([self._writing], timeout_s).done:
            return False
        self._writing.result()
        return True

    def load(self, folder: Path, run: str, hotkey: str) -> SavedState | None:
        """None if there is no file. Raises FormatError."""
        remove_drafts(folder)  # a kill in the middle of a write leaves one, as large as the state
        path = self.path(folder)
        return load(path, run, hotkey, self.trainer) if path.exists() else None

    def forget(self, folder: Path) -> None:
        with suppress(OSError):
            self.path(folder).unlink()


def _header(label: Label, tensors: Mapping[str, Tensor]) -> bytes:
    """That of a safetensors file in which these follow in order, as fp32."""
    entries: dict[str, object] = {"__metadata__": {LABEL: label.encode().decode()}}
    start = 0
    for name, tensor in tensors.items():
        end = start + torch.float32.itemsize * tensor.numel()
        entries[name] = {"dtype": "F32", "shape": list(tensor.shape), "data_offsets": [start, end]}
        start = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # so that the tensors are aligned
    return struct.pack("<Q", len(text)) + text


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
