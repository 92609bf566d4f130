"""This process's resident memory, from Linux's own high-water mark, which misses no short peak."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path

STATUS = Path("/proc/self/status")
CLEAR = Path("/proc/self/clear_refs")
RESET_PEAK = "5"


def available() -> bool:
    return CLEAR.exists() and hasattr(ctypes.CDLL(None), "malloc_trim")


def peak_bytes() -> int:
    """Since the start, or since the last `extra_bytes` began."""
    return _status("VmHWM")


def extra_bytes(work: Callable[[], object]) -> int:
    """The most that `work` adds at any moment."""
    ctypes.CDLL(None).malloc_trim(0)  # else it could reuse freed pages that are still resident, unseen
    CLEAR.write_text(RESET_PEAK)
    before = _status("VmRSS")
    work()
    return max(peak_bytes() - before, 0)


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+) kB", STATUS.read_text())[0])
