"""A miner's undelivered update on disk, so that a kill between commit and reveal costs it nothing."""

from contextlib import suppress
from pathlib import Path

from loguru import logger

from neurons.common.errors import FormatError, NewerFormat, UserError
from neurons.common.files import remove_drafts, write_whole
from neurons.protocol.uploads import Upload

UPDATE = "update.upload"  # the bytes that go into the bucket


class SavedUpdate:
    """A disk that fails is an error in the log. It never stops the miner."""

    def __init__(self, folder: Path, run: str, hotkey: str) -> None:
        self.path = folder / UPDATE
        self.run = run
        self.hotkey = hotkey

    def load(self) -> Upload | None:
        remove_drafts(self.path.parent)
        try:
            return Upload.own(self.path.read_bytes(), self.run, self.hotkey)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except NewerFormat as error:
            raise UserError(
                f"a later release wrote {self.path}; update Gauntlet, or remove the file"
            ) from error
        except (FormatError, OSError) as error:
            logger.warning("The update in {} is unusable, so it is not sent: {}", self.path, error)
            return None

    def keep(self, update: Upload) -> bool:
        """Whether it is on disk."""
        try:
            write_whole(self.path, update.encode())
        except OSError as error:
            logger.error(
                "Could not save the update to {}: {}. A restart would lose it; make room there, or change "
                "--state-dir",
                self.path,
                error.strerror or error,
            )
            return False
        return True

    def drop(self) -> None:
        with suppress(OSError):
            self.path.unlink()
