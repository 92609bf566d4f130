"""What a miner keeps on disk so that a kill costs it little: its undelivered update, and its state.

A disk that fails is an error in the log. It never stops the miner.
"""

from contextlib import suppress
from pathlib import Path

from loguru import logger

from neurons.common.errors import FormatError, NewerFormat, UserError
from neurons.common.files import write_whole
from neurons.common.threads import WAKE_S
from neurons.protocol.documents import read_signed
from neurons.protocol.uploads import LENGTH, Header, Upload
from neurons.training.saved_state import SavedState, Saver

UPDATE = "update.upload"  # the bytes that go into the bucket


class StateFolder:
    def __init__(self, folder: Path, run: str, hotkey: str, saver: Saver) -> None:
        self.folder, self.run, self.hotkey, self.saver = folder, run, hotkey, saver
        self.state_path, self.update_path = saver.path(folder), folder / UPDATE
        self._window: int | None = None  # the last one that the trainer has trained
        self._writing = False
        self._current = False  # whether the file holds the state as it was after that window

    def resume(self) -> Upload | None:
        """Restore the trainer, and say from which window. Returns the update that may be undelivered."""
        saved = self._load_state()
        update = self._load_update() or (saved.upload if saved else None)
        if saved is None:
            if update:
                number = update.header.doc.window
                logger.info("No state was saved with the update of window {}; the optimizer is fresh", number)
            return update
        self._window, self._current = min(saved.windows, default=None), True
        which = "of a window that the file does not name"
        if saved.windows:
            which = "of window " + " on some ranks, and on others of window ".join(map(str, saved.windows))
        older = ""
        if update and self._window is not None and self._window < update.header.doc.window:
            older = f"; that is older than the saved update, which is of window {update.header.doc.window}"
        logger.info("Resumed the optimizer and error feedback {}, from {}{}", which, self.state_path, older)
        return update

    def keep_update(self, update: Upload) -> bool:
        """Whether it is on disk."""
        try:
            write_whole(self.update_path, update.encode())
        except OSError as error:
            self._complain("the update", self.update_path, error)
            return False
        return True

    def drop_update(self) -> None:
        with suppress(OSError):
            self.update_path.unlink()

    def begin_saving(self, window: int | None) -> None:
        """Write the state in the background. Call `finish_saving` before the trainer trains again."""
        self._window, self._current = window, False
        try:
            self.saver.begin(self.folder, self.run, self.hotkey, window)
        except OSError as error:
            self._complain("the optimizer", self.state_path, error)
        else:
            self._writing = True

    def still_saving(self, timeout_s: float) -> bool:
        """After waiting this long at most."""
        if not self._writing:
            return False
        try:
            if not self.saver.ended(timeout_s):
                return True
            self._current = True
            logger.debug("Saved the optimizer and error feedback of window {}", self._window)
        except OSError as error:
            self._complain("the optimizer", self.state_path, error)
        self._writing = False
        return False

    def finish_saving(self) -> None:
        while self.still_saving(WAKE_S):
            pass

    def close(self, last_trained: int | None) -> None:
        """Leave the state of the last whole window on disk. Steps of an unfinished one are made again."""
        self.finish_saving()
        window = self._window if last_trained is None else last_trained
        if not (self._current and window == self._window and self.state_path.exists()):
            self.begin_saving(window)
            self.finish_saving()
        if self._current:
            logger.info("Saved the optimizer and error feedback")

    def forget(self) -> None:
        self.finish_saving()
        self.saver.forget(self.folder)
        self.drop_update()

    def _load_state(self) -> SavedState | None:
        try:
            saved = self.saver.load(self.folder, self.run, self.hotkey)
        except NewerFormat as error:
            raise _too_new(self.state_path) from error
        except FormatError as error:
            logger.warning(
                "Starting with a fresh optimizer, since {} is unusable: {}", self.state_path, error
            )
            return None
        if saved is None and (other := next(self.folder.glob("miner*.safetensors"), None)):
            logger.warning("Starting with a fresh optimizer, since {} is of another count of ranks", other)
        return saved

    def _load_update(self) -> Upload | None:
        try:
            data = self.update_path.read_bytes()
            length = int.from_bytes(data[: LENGTH.size], "little")
            header = read_signed(Header, data[LENGTH.size : LENGTH.size + length])
            if (header.doc.run, header.doc.hotkey) != (self.run, self.hotkey):
                raise FormatError(f"it is of {header.doc.hotkey} in run {header.doc.run[:16]}")
            return Upload.decode(data, header.digest)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except NewerFormat as error:
            raise _too_new(self.update_path) from error
        except (FormatError, OSError) as error:
            logger.warning("The update in {} is unusable, so it is not sent: {}", self.update_path, error)
            return None

    def _complain(self, what: str, path: Path, error: OSError) -> None:
        logger.error(
            "Could not save {} to {}: {}. A restart would lose it; make room there, or change --state-dir",
            what,
            path,
            error.strerror or error,
        )


def _too_new(path: Path) -> UserError:
    return UserError(f"a later release wrote {path}; update Gauntlet, or remove the file")
