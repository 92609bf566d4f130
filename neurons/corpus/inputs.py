"""Which files make up a corpus, in what order, and whether they are still the same."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from neurons.common.errors import UserError
from neurons.corpus.notes import Note, Remark

Show = Callable[[str, int, int | None], None]  # a stage, how much of it is done, and of how much if known


@dataclass(frozen=True, slots=True)
class File:
    path: Path
    name: str  # from the input down, so that a corpus can move between two runs
    size: int
    changed_ns: int

    def require_unchanged(self) -> None:
        status = self.path.stat()
        if (status.st_size, status.st_mtime_ns) != (self.size, self.changed_ns):
            raise UserError(f"{self.path} changed while it was read; prepare it once nothing writes to it")


@dataclass(frozen=True)
class Inputs:
    files: list[File]
    skipped: list[Remark]

    @classmethod
    def find(cls, paths: Sequence[Path], out: Path) -> "Inputs":
        inputs = cls([], [])
        seen: set[str] = set()
        for root in paths:
            _check(root, out)
            for path in _walk(root) if root.is_dir() else [root]:
                name = os.fsencode(path.relative_to(root) if path != root else path.name)
                inputs._add(path, name.decode(errors="replace"), path == root, seen)
        return inputs

    def _add(self, path: Path, name: str, named: bool, seen: set[str]) -> None:
        if path.name.startswith(".") and not named:
            self.skipped.append(Remark(Note.HIDDEN, name))
        elif not path.is_file():
            self.skipped.append(Remark(Note.NOT_A_FILE, name))
        elif (real := os.path.realpath(path)) in seen:
            self.skipped.append(Remark(Note.GIVEN_TWICE, name))
        else:
            seen.add(real)
            status = path.stat()
            self.files.append(File(path, name, status.st_size, status.st_mtime_ns))

    def digest(self, show: Show) -> str:
        """Of names and contents. Times would differ after a copy, as when a rented machine is replaced."""
        whole, done, total = hashlib.sha256(), 0, sum(file.size for file in self.files)
        for file in self.files:
            whole.update(f"{file.name}\0{file.size}\0".encode())
            with file.path.open("rb") as stream:
                while block := stream.read(2**20):
                    whole.update(block)
                    show("Hashing the inputs", done := done + len(block), total)
        return whole.hexdigest()


def _check(root: Path, out: Path) -> None:
    if not root.exists():
        raise UserError(f"{root} does not exist; give files of text, JSON Lines or Parquet, or folders")
    if not root.is_dir() and not root.is_file():
        raise UserError(f"{root} is a pipe or a device, and inputs are read more than once; save it first")
    if Path(os.path.realpath(out)).is_relative_to(root.resolve()):
        raise UserError(f"--out {out} is within the input {root}; choose a folder outside it")


def _walk(folder: Path) -> Iterator[Path]:
    """In the order of their names. Hidden and linked folders are given too, but not entered."""
    for path in sorted(folder.iterdir(), key=lambda path: os.fsencode(path.name)):
        if path.is_dir() and not path.is_symlink() and not path.name.startswith("."):
            yield from _walk(path)
        else:
            yield path
