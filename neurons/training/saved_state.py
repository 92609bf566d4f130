"""The file that holds a miner's state: its optimizer and its error feedback.

It is one safetensors file. The model is not in it, since that comes from the validators' checkpoints.
"""

import json
import struct
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import safetensors
import torch
from torch import Tensor

from gauntlet.schema import Count, Digest, Hotkey
from neurons.common.errors import FormatError, NewerFormat
from neurons.common.files import remove_drafts, replacing
from neurons.common.threads import in_background
from neurons.protocol.documents import Document
from neurons.protocol.manifest import OptimizerName
from neurons.protocol.uploads import Upload
from neurons.training.distributed.rank_group import collective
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


def save(path: Path, run: str, hotkey: str, trainer: Trainer, window: int | None) -> None:
    """Raises OSError, and then leaves the last file as it was."""
    label = Label(run=run, hotkey=hotkey, optimizer=trainer.manifest.inner.optimizer, window=window)
    tensors = dict(sorted(trainer.state().items()))
    # One tensor at a time. The library's writer needs all of them on the host at once.
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(_header(label, tensors))
        for tensor in tensors.values():
            file.write(tensor.to("cpu", torch.float32).reshape(-1).contiguous().numpy().data)


class Outcome(NamedTuple):
    """What one rank tells the others about its file."""

    status: Literal["ok", "writing", "missing", "failed", "newer"]
    reason: str = ""
    windows: Sequence[int] = ()


class Saver:
    """A trainer's file, in a run's folder. It is written in a thread, while the miner waits for the chain.

    Each rank has a file on its own disk, and they resume all together or not at all. A kill can leave some
    ranks a window behind. No rank's state depends on another's, so those resume too.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.group = trainer.group
        self._writing: Future[None] | None = None
        self.group.share(self)

    def path(self, folder: Path) -> Path:
        if self.group.size == 1:
            return folder / STATE
        return folder / f"miner-{self.group.rank}-of-{self.group.size}.safetensors"

    def begin(self, folder: Path, run: str, hotkey: str, window: int | None) -> None:
        """The trainer must not train until `ended` says so. Raises OSError."""
        self._require_all_ranks()
        self._begin(folder, run, hotkey, window)

    def ended(self, timeout_s: float) -> bool:
        """Whether the last write has ended, after waiting this long at most. Raises OSError if it failed."""
        self._require_all_ranks()
        outcomes = self._wait(timeout_s)
        if any(outcome.status == "writing" for outcome in outcomes):
            return False
        if reason := _first_reason(outcomes):
            raise OSError(reason)
        return True

    def load(self, folder: Path, run: str, hotkey: str) -> SavedState | None:
        """None if there is no file. Raises FormatError."""
        upload, outcomes = self._load(folder, run, hotkey)
        statuses = {outcome.status for outcome in outcomes}
        if statuses == {"missing"}:
            return None
        if reason := _first_reason(outcomes):
            self.trainer.reset()  # Other ranks may have loaded theirs.
            raise NewerFormat(reason) if "newer" in statuses else FormatError(reason)
        windows = {window for outcome in outcomes for window in outcome.windows}
        return SavedState(tuple(sorted(windows)), upload)

    @collective
    def forget(self, folder: Path) -> None:
        with suppress(OSError):
            self.path(folder).unlink()

    @collective
    def _begin(self, folder: Path, run: str, hotkey: str, window: int | None) -> None:
        self._writing = in_background(partial(save, self.path(folder), run, hotkey, self.trainer, window))

    @collective
    def _wait(self, timeout_s: float) -> list[Outcome]:
        if self._writing is None:
            return self._all_gather(Outcome("ok"))
        if not wait([self._writing], timeout_s).done:
            return self._all_gather(Outcome("writing"))
        try:
            self._writing.result()
        except OSError as error:
            return self._all_gather(Outcome("failed", str(error.strerror or error)))
        return self._all_gather(Outcome("ok"))

    @collective
    def _load(self, folder: Path, run: str, hotkey: str) -> tuple[Upload | None, list[Outcome]]:
        remove_drafts(folder)  # A kill in the middle of a write leaves one, as large as the state.
        if not self.path(folder).exists():
            return None, self._all_gather(Outcome("missing", "there is no file"))
        try:
            saved = load(self.path(folder), run, hotkey, self.trainer)
        except FormatError as error:
            status: Literal["newer", "failed"] = "newer" if isinstance(error, NewerFormat) else "failed"
            return None, self._all_gather(Outcome(status, str(error)))
        return saved.upload, self._all_gather(Outcome("ok", windows=saved.windows))

    def _all_gather(self, ours: Outcome) -> list[Outcome]:
        return [Outcome(*fields) for fields in self.group.all_gather(ours)]

    def _require_all_ranks(self) -> None:
        """A node that closes after a rank has failed logs that its state was not saved."""
        if self.group.failed:
            raise OSError("a rank has failed")


def _first_reason(outcomes: Sequence[Outcome]) -> str | None:
    for rank, outcome in enumerate(outcomes):
        if outcome.status != "ok":
            reason = outcome.reason or outcome.status
            return f"on rank {rank}, {reason}" if len(outcomes) > 1 else reason
    return None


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


def _require_fit(name: str, dtype: str, shape: list[int], expected: Mapping[str, Shape]) -> None:
    """This comes before torch sees the tensor, since torch has many ways to fail on an odd one."""
    if name == UPLOAD:
        fits = dtype == "U8" and len(shape) == 1
    else:
        fits = dtype == "F32" and tuple(shape) == expected.get(name)
    if not fits:
        raise FormatError(f"its tensor {name!a:.80} does not fit the model")
