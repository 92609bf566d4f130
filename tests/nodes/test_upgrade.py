"""The last release and this one in one run: nodes are upgraded at any point of a window."""

import importlib
import io
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from neurons import protocol
from neurons.protocol.manifest import FinalSpec
from neurons.service.validating import Validating
from tests.nodes.harness import TOY_V2, Through, ToyNet

ROOT = Path(__file__).parents[2]
LAST_RELEASE = os.environ.get("LAST_RELEASE", "eaec98a")
MODULES = "run", "service.roles", "storage.folder", "chain", "audit.replay", "errors"
NODES = "vwab"


def release(package):
    return SimpleNamespace(
        **{m.rpartition(".")[2]: importlib.import_module(f"{package}.{m}") for m in MODULES}
    )


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """Its nodes and rules, from git, under other names. The optimizer's bits are pinned by golden files."""
    archive = subprocess.run(
        ["git", "archive", LAST_RELEASE, "neurons", "gauntlet"], cwd=ROOT, capture_output=True, check=False
    )
    if archive.returncode:
        pytest.skip(f"this clone has no commit {LAST_RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        for file in filter(lambda file: file.name.endswith(".py"), files):
            source = files.extractfile(file).read().decode()
            (path := folder / f"old_{file.name}").parent.mkdir(parents=True, exist_ok=True)
            path.write_text(re.sub(r"(?m)^( *from )(neurons|gauntlet)\b", r"\1old_\2", source), "utf-8")
    sys.path.insert(0, str(folder))
    yield release("old_neurons")
    sys.path.remove(str(folder))


class Mixed(ToyNet):
    def __init__(self, folder, code):
        super().__init__(folder, "", stakes=(), policy=TOY_V2)
        self.roles, self.version_keys = {}, set()
        for name, stake in zip(NODES, (60, 40, 0, 0), strict=True):
            self.register(name, stake)
        self.chain.advance(3)
        for name in NODES:
            self.restart(name, code)

    def restart(self, name, code):
        """As on SIGTERM."""

        def write(real, *args, **options):
            try:
                real(*args, **options)
            except release("neurons").chain.ChainError as error:
                raise code.chain.ChainError(str(error)) from error

        def set_weights(real, weights, version_key):
            self.version_keys.add(version_key)
            write(real, weights, version_key)

        if name in self.roles:
            self.roles[name].close()
        store = code.folder.FolderStore(self.buckets, name)
        chain = Through(self.chain.connect(self.hotkey(name)), commit=write, set_weights=set_weights)
        means = code.roles.Means(
            key=self.key(name), chain=chain, bucket=store, folder=self.buckets / f"{name}.state"
        )
        run = code.run.Run.open(store, self.run.address, self.run.id, self.chain.owner_hotkey)
        validating = getattr(code.roles, "Validating", Validating)
        role = validating(run, means) if name in "vw" else code.roles.Mining(run, means, 1)
        self.roles[name], self.nodes[name] = role, role.node
        self.start(name, role.node.live())


def opened_by(code, net):
    store = code.folder.FolderStore(net.buckets, "a")
    return code.run.Run.open(store, net.run.address, net.run.id, net.chain.owner_hotkey)


def test_a_manifest_without_newer_options_has_the_bytes_that_the_release_writes(tmp_path, old):
    net = ToyNet(tmp_path, "", stakes=(), policy=TOY_V2)
    assert opened_by(old, net).manifest.encode() == net.run.manifest.encode()


@pytest.mark.parametrize("option", ["optimizer", "schedule", "final"])
def test_the_release_says_to_update_for_a_manifest_with_one(tmp_path, old, option):
    if hasattr(old.run.Manifest, "written_version"):
        pytest.skip("this release has the options")
    plain = ToyNet.draft().manifest.doc
    final = FinalSpec(from_step=1, shards=plain.data.shards, held_out=plain.data.held_out)
    part, value = {"optimizer": ("inner", "muon"), "schedule": ("inner", "wsd"), "final": ("data", final)}[
        option
    ]
    changed = {part: getattr(plain, part).model_copy(update={option: value})}
    net = ToyNet(tmp_path, "", stakes=(), policy=TOY_V2, **changed)
    with pytest.raises(old.errors.UserError, match=r"manifest format 2 .*update Gauntlet"):
        opened_by(old, net)
    assert opened_by(release("neurons"), net).manifest == net.run.manifest


def test_the_release_says_to_update_for_a_policy_that_it_lacks(tmp_path, old):
    if "hardened v3" in importlib.import_module("old_gauntlet.policies").VERSIONS:
        pytest.skip("this release has the policy")
    with pytest.raises(old.errors.UserError, match=r"manifest format .*update Gauntlet"):
        opened_by(old, ToyNet(tmp_path / "new", "", stakes=()))
    net = ToyNet(tmp_path / "amended", "", stakes=(), policy=TOY_V2)
    store = old.folder.FolderStore(net.buckets, "a")
    assert opened_by(old, net.amend(terms={"burn": 0.5})).refreshed(store).terms.changes
    with pytest.raises(old.errors.UserError, match=r"amendments format .*update Gauntlet"):
        opened_by(old, net.amend(policy="hardened", parameters={"sample": 6})).refreshed(store)


@pytest.fixture(scope="module")
def undisturbed(old, tmp_path_factory):
    return Mixed(tmp_path_factory.mktemp("undisturbed"), old).finish(7)


@pytest.mark.parametrize(("deadline", "blocks"), [("open", 1), ("seal", -2), ("reveal", 1), ("propose", 1)])
def test_a_node_keeps_its_state_and_hash_and_loses_at_most_a_window(
    tmp_path, old, undisturbed, deadline, blocks
):
    before, after = old, release("neurons")
    net = Mixed(tmp_path, before)
    for window, name in enumerate(NODES, 3):  # one after another, so that both releases run side by side
        net.run_until(getattr(net.window(window), deadline) + blocks)
        net.restart(name, after)
    # A miner that had lost its optimizer or its error feedback would send other updates.
    assert net.finish(7).hashes() == undisturbed.hashes()
    assert len(net.hashes()) == 1
    for name in "vw":
        assert len(net.recorded(name)) >= 7
        assert net.record(7, name).number == len(net.recorded(name)) - 1
        assert all(net.entry(w, miner, name).verdict.ok for w in net.recorded(name) for miner in "ab")
        for code in before, after:
            assert code.replay.replay(net.path(name, net.run.keys.tip).parent).mismatch is None
    assert net.version_keys == {protocol.VERSION}
