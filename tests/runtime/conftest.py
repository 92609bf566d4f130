import os
import sys
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
from loguru import logger

from neurons import cli
from neurons.chain.embedded import EmbeddedChain, Limits
from neurons.sandbox.fake_subtensor import LoopbackNode
from neurons.sandbox.localnet.members import Member, sdk_caches
from tests import servers
from tests.cli.cli import GAUNTLET


@pytest.fixture(autouse=True)
def apart(tmp_path, monkeypatch, threads):
    """From the developer's own settings, wallets and .env file. Commands change os.environ."""
    threads(1)
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("BT_", "GAUNTLET_"))}
    tools = {k: v for k, v in os.environ.items() if k.endswith(("_MINIO", "_METADATA", "_SERVERS"))}
    before = dict(os.environ)
    os.environ.clear()
    os.environ.update(kept | tools | sdk_caches(tmp_path) | {"HOME": str(tmp_path / "home")})
    monkeypatch.chdir(tmp_path)
    yield
    os.environ.clear()
    os.environ.update(before)
    logger.remove()


@dataclass
class Done:
    code: int
    out: str
    err: str


@pytest.fixture
def gauntlet(monkeypatch, capsys):
    """The command in this process, which saves loading torch each time."""

    def run(*args):
        before = dict(os.environ)
        monkeypatch.setattr(sys, "argv", [*map(str, (GAUNTLET, *args))])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        os.environ.clear()
        os.environ.update(before)
        return Done(stop.value.code or 0, *capsys.readouterr())

    return run


class Subnet:
    """The SDK's chain and MinIO. Each write gets a block at once, and is final at once."""

    def __init__(self, stack, folder, minio, **limits):
        roles = {"owner": "validator", "miner": "miner", "kin": "miner", "stranger": "miner"}
        self.members = {name: Member(folder, 0, name, role) for name, role in roles.items()}
        owner, miner, kin, _ = self.members.values()
        self.chain = EmbeddedChain(owner.hotkey, Limits(commit_reveal=False, finality_blocks=0, **limits))
        self.node = stack.enter_context(LoopbackNode(self.chain, servers.metadata_file(), instant=True))
        self.node.register(owner.hotkey, 10**9)
        self.node.register(miner.hotkey)
        self.node.register(kin.hotkey, coldkey=owner.hotkey)
        self.node.advance(8)
        self.bucket_name = f"test-{os.urandom(4).hex()}"
        shared = minio.bucket(self.bucket_name, public=False)
        for member in self.members.values():
            member.configure(self.node.url, shared)

    def __call__(self, name, **changes):
        """The flag that gives this member's settings, with some of them changed."""
        member = self.members[name]
        path = member.env_file.with_name(f"{name}-{os.urandom(4).hex()}.env")
        path.write_text(member.env_file.read_text() + "".join(f"{k}={v}\n" for k, v in changes.items()))
        return f"--env-file={path}"


@pytest.fixture
def subnet(tmp_path, minio):
    with ExitStack() as stack:
        yield Subnet(stack, tmp_path, minio)
