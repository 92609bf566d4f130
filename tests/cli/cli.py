import json
import subprocess
import sys
from pathlib import Path

from neurons.cli import app

GAUNTLET = Path(sys.executable).with_name("gauntlet")


def gauntlet(*args, cwd=None):
    return subprocess.run([GAUNTLET, *map(str, args)], capture_output=True, text=True, cwd=cwd, timeout=900)


def invoke(*args):
    """Run a command in this process, and return its exit code. A UserError is raised, not printed."""
    return app([*map(str, args)], standalone_mode=False) or 0


def gauntlet_json(*args, code=0, cwd=None):
    return printed_json(gauntlet(*args, "--json", cwd=cwd), code)


def printed_json(done, code=0):
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout)


def modules_after(*args):
    """The top-level modules that a command imports."""
    done = subprocess.run(
        [sys.executable, "-X", "importtime", GAUNTLET, *map(str, args)],
        capture_output=True,
        text=True,
        check=True,
    )
    return {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
