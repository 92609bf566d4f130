"""Which files make up a corpus, in what order, and whether they are still the same."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from neurons.common.errors import UserError
from neurons.corpus.notes import Note, Remark

# Reports a stage, how much of it is done, and its total if that is known.
Show = Callable[[str, int, int | None], None]


@dataclass(frozen=True, slots=True)
class InputFile:
    path: Path
    name: str  # relative to the input that was given, so that a corpus can move between two runs
    size: int
    changed_ns: int

    @classmethod
    def at(cls, path: Path, name: str) -> Self:
        status = path.stat()
        return cls(path, name, status.st_size, status.st_mtime_ns)

    def require_unchanged(self) -> None:
        if self != self.at(self.path, self.name):
            raise UserError(f"{self.path} changed while it was read; prepare it once nothing writes to it")


@dataclass(frozen=True)
class Inputs:
    files: list[InputFile]
    skipped: list[Remark]

    @classmethod
    def find(cls, roots: Sequence[Path]) -> Self:
        """Each root is a file or a folder. A root itself is never skipped as hidden or as a pipe."""
        files, skipped = [], []
        seen: set[str] = set()
        for root in roots:
            if not root.exists():
                raise UserError(
                    f"{root} does not exist; give files of text, JSON Lines or Parquet, or folders"
                )
            for path in walk(root):
                name = os.fsencode(path.name if path == root else path.relative_to(root)).decode(
                    errors="replace"
                )
                if path != root and path.name.startswith("."):
                    skipped.append(Remark(Note.HIDDEN, name))
                elif path != root and not path.is_file():
                    skipped.append(Remark(Note.NOT_A_FILE, name))
                elif (real := os.path.realpath(path)) in seen:
                    skipped.append(Remark(Note.GIVEN_TWICE, name))
                else:
                    seen.add(real)
                    files.append(InputFile.at(path, name))
        return cls(files, skipped)

    def digest(self, show: Show) -> str:
        """The hash of the files' names and contents. It leaves out their times, which a copy changes."""
        digest = hashlib.sha256()
        total = sum(file.size for file in self.files)
        done = 0
        for file in self.files:
            digest.update(f"{file.name}\0{file.size}\0".encode())
            with file.path.open("rb") as stream:
                while block := stream.read(2**20):
                    digest.update(block)
                    done += len(block)
                    show("Hashing the inputs", done, total)
        return digest.hexdigest()


def walk(root: Path) -> Iterator[Path]:
    """A file, or all that is under a folder, by name. Hidden and linked folders are given but not entered."""
    if not root.is_dir():
        yield root
        return
    for path in sorted(root.iterdir(), key=lambda path: os.fsencode(path.name)):
        if path.is_symlink() or path.name.startswith("."):
            yield path
        else:
            yield from walk(path)
