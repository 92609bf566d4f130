import subprocess
import sys

import pytest
from loguru import logger

from neurons.common.threads import parallel_map

STOPPED = """
import os, signal, sys, threading
from neurons.common.threads import parallel_map

def work(item):
    if item:
        os.kill(os.getpid(), signal.SIGTERM)
    threading.Event().wait()

signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
parallel_map(work, [0, 1])
"""


def test_a_stop_signal_ends_the_process_while_work_hangs():
    assert subprocess.run([sys.executable, "-c", STOPPED], timeout=30).returncode == 7


def test_log_lines_keep_the_callers_context():
    nodes = []
    sink = logger.add(lambda line: nodes.append(line.record["extra"].get("node")), level="TRACE")
    with logger.contextualize(node="v0"):
        parallel_map(lambda _: parallel_map(logger.trace, "ab"), "ab")
    logger.remove(sink)
    assert nodes == ["v0"] * 4


def test_nothing_is_begun_after_a_failure():
    begun = []
    with pytest.raises(ZeroDivisionError):
        parallel_map(lambda item: begun.append(item) or 1 / 0, range(100), width=2)
    assert len(begun) <= 2


def test_the_interface_and_the_folder_store_stay_light():
    check = "import sys, neurons.storage.folder; assert not {'botocore', 'urllib3', 'torch'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", check], check=True)
