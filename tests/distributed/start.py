"""Starting the ranks of a test on loopback, as torchrun would."""

import os
import socket
import subprocess
import sys
from pathlib import Path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def on_two_ranks(module, folder, **variables):
    """Their exit codes."""
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    place |= {"LOCAL_WORLD_SIZE": "2"} | variables
    command = [sys.executable, "-m", module, str(folder)]
    ranks = [
        subprocess.Popen(
            command,
            cwd=Path(__file__).parents[2],
            env=os.environ | place | {"RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        return [rank.wait(timeout=300) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
