"""A short run under the current rule, with audits of each kind of result. The simulation plays it."""

import atexit
import tempfile
from functools import cache
from pathlib import Path
from shutil import rmtree

from loguru import logger

VALIDATOR = "v0"
SEED, WINDOWS = 2, 10


@cache
def audited_run() -> Path:
    """A folder that is laid out as a golden run's is."""
    from simulation.trial import trial

    folder = Path(tempfile.mkdtemp(prefix="gauntlet-"))
    atexit.register(rmtree, folder, ignore_errors=True)
    logger.remove()
    with trial(SEED, ((100,), 0), audits={"audit_windows": 1, "seats": 4}) as played:
        played.play(WINDOWS, faults=False)
        for key, data in played.validators()[0].site.objects.items():
            path = folder / key.removeprefix(played.run.paths.root).lstrip("/")
            if path.parent.name == "records" or path.parent == folder:
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(data)
    return folder
