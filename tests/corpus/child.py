"""Runs `prepare` in a process of its own for each line of input. It forks, to import torch only once."""

import json
import os
import signal
import sys
from itertools import count
from pathlib import Path

from neurons.corpus.prepare import Options, prepare


def run(inputs, out, options, stop_at=None, stop_with=signal.SIGKILL):
    """It signals itself just before its `stop_at`th change to a folder."""
    changes = count()

    def hook(event, _):
        if event in ("os.rename", "os.remove", "os.mkdir") and next(changes) == stop_at:
            signal.raise_signal(stop_with)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.addaudithook(hook)
    try:
        prepare(list(map(Path, inputs)), Path(out), Options(**options))
    except KeyboardInterrupt:
        os._exit(130)
    os._exit(0)


if __name__ == "__main__":
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            run(**json.loads(line))
        _, status, usage = os.wait4(pid, 0)
        peak_mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        print(json.dumps([os.waitstatus_to_exitcode(status), peak_mib]), flush=True)
