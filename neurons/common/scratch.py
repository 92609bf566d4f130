"""Large objects that a node needs for a while: on disk where it can write, and otherwise in memory."""

import shutil
from contextlib import suppress
from pathlib import Path

from loguru import logger

from neurons.common.files import write_whole


class Scratch:
    """Objects lie in groups, which are deleted whole. A disk that fails is only an error in the log."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self._in_memory: dict[str, dict[str, bytes]] = {}

    def write(self, group: str, name: str, data: bytes) -> None:
        if self.folder:
            try:
                return write_whole(self.folder / group / name, data)
            except OSError as error:
                logger.error(
                    "Could not write {}: {}. A restart would lose it; make room there, or change --state-dir",
                    self.folder / group / name,
                    error.strerror or error,
                )
        self._in_memory.setdefault(group, {})[name] = data

    def flush(self) -> None:
        """Write what is held in memory again, in case the disk was full before."""
        held, self._in_memory = self._in_memory, {}
        for group, objects in held.items():
            for name, data in objects.items():
                self.write(group, name, data)

    def read(self, group: str, name: str) -> bytes | None:
        data = self._in_memory.get(group, {}).get(name)
        if data is None and self.folder:
            with suppress(OSError):
                return (self.folder / group / name).read_bytes()
        return data

    def groups(self) -> set[str]:
        on_disk = []
        if self.folder:
            with suppress(OSError):
                on_disk = [path.name for path in self.folder.iterdir()]
        return {*self._in_memory, *on_disk}

    def delete(self, group: str) -> None:
        self._in_memory.pop(group, None)
        if self.folder:
            shutil.rmtree(self.folder / group, ignore_errors=True)
