"""Reading the records of some windows, in order and a few at a time."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import count

from neurons.protocol import paths
from neurons.protocol.documents import Envelope, read_envelope, read_signed
from neurons.protocol.records import Record
from neurons.records.places import Bucket, Folder, Source
from neurons.records.verifier import Mismatch, parsing

Stored = tuple[int, bytes]  # a window and its record

BATCH = 16  # records that are read from a bucket side by side, and so held at once
LONGEST_SEARCH = 256  # windows in a row that are asked for in vain


def envelopes(source: Source, windows: Sequence[int]) -> Iterator[tuple[int, Envelope]]:
    """In a bucket, a window may have none."""
    stored = _from_folder(source, windows) if isinstance(source, Folder) else _from_bucket(source, windows)
    for window, data in stored:
        with parsing(window):
            envelope = read_envelope(Record, data)
        yield window, envelope


def after(windows: Sequence[int], window: int) -> Sequence[int]:
    if isinstance(windows, range):  # it may be too long to have a length
        return range(window + 1, windows.stop)
    return windows[bisect_right(windows, window) :]


def _from_folder(source: Folder, windows: Sequence[int]) -> Iterator[Stored]:
    for window in windows:
        if (data := record(source, window)) is None:
            raise Mismatch(window, "its record is missing: what has its name is not a file")
        yield window, data


def _from_bucket(source: Bucket, windows: Sequence[int]) -> Iterator[Stored]:
    in_vain = 0
    for batch in batches(windows):
        if in_vain >= LONGEST_SEARCH:  # a long absence, or a tip that names a far window
            for linked in batches(_linked(source, batch[0], windows[-1])):
                yield from _side_by_side(source, linked)
            return
        found = _side_by_side(source, batch)
        in_vain = 0 if found else in_vain + len(batch)
        yield from found


def batches(windows: Sequence[int]) -> Iterator[Sequence[int]]:
    for start in count(0, BATCH):
        if not (batch := windows[start : start + BATCH]):
            return
        yield batch


def _side_by_side(source: Bucket, windows: Sequence[int]) -> list[Stored]:
    read = source.map(lambda window: record(source, window), windows)
    return [(window, data) for window, data in zip(windows, read, strict=True) if data is not None]


def _linked(source: Bucket, first: int, window: int) -> list[int]:
    """The windows from `first` on that the links lead to, back from this one. The ledger judges them."""
    windows = []
    while window >= first and (data := record(source, window)) is not None:
        windows.append(window)
        with parsing(window):
            previous = read_signed(Record, data).doc.previous
        if previous is None or previous.window >= window:
            break
        window = previous.window
    return windows[::-1]


def record(source: Source, window: int) -> bytes | None:
    return source.read(f"{paths.RECORDS}/{paths.record_name(window)}", Record.MAX_BYTES + 1)
