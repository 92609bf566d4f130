"""Flags, variables and .env files; logs and metrics; and the commands that the docs give."""

import io
import json
import re
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer
import yaml
from loguru import logger

from neurons.cli import app
from neurons.common.errors import UserError
from neurons.common.events import log_event
from neurons.runtime import logs, metrics
from neurons.runtime.settings import Settings
from neurons.training.devices import DeviceConfig
from scripts import min_compute

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


@pytest.fixture
def settings(gauntlet, monkeypatch):
    def parse(*args):
        seen = []
        monkeypatch.setattr("neurons.cli.node.serve", lambda settings, *_, **__: seen.append(settings))
        done = gauntlet("miner", *args)
        return seen[0] if seen else done.err

    return parse


def test_a_flag_beats_a_named_file_which_beats_the_environment_which_beats_dot_env(settings, monkeypatch):
    Path(".env").write_text("BT_WALLET=dot\nBT_WALLET_HOTKEY=dot\n")
    Path("named").write_text("BT_WALLET=named\n")
    assert settings().wallet == "dot"
    monkeypatch.setenv("BT_WALLET", "environment")
    assert (settings().wallet, settings().wallet_hotkey) == ("environment", "dot")
    named = settings("--env-file", "named")
    assert (named.wallet, named.wallet_hotkey) == ("named", "default")
    assert settings("-w", "flag", "--env-file", "named").wallet == "flag"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_dot_env_as_people_save_it(settings, encoding):
    text = 'GAUNTLET_NETUID = 12 # ours\r\n\r\nexport BT_WALLET="a ${b} c"\r\nGAUNTLET_THREADS=\r\nOTHER=1'
    Path(".env").write_bytes(text.encode(encoding))
    assert settings() == Settings(netuid=12, wallet="a ${b} c")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "latin-1"])
def test_a_named_file_with_accents_and_names_in_another_case(settings, encoding):
    text = "bt_wallet=Miner\rGauntlet_State_Dir=/srv/mon été\r\rbt_wallet_path='/srv/clés à moi'\r"
    Path("mes clés.ENV").write_bytes(text.encode(encoding))
    assert settings("--env-file", "mes clés.ENV") == Settings(
        wallet="Miner", state_dir=Path("/srv/mon été"), wallet_path=Path("/srv/clés à moi")
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gauntlet_buket=x", "did you mean GAUNTLET_BUCKET?"),
        ("GAUNTLET_BUKET=x", "did you mean GAUNTLET_BUCKET?"),
        ("GAUNTLET_BUCKET_SECRET: hunter2", "line 3: write NAME=value"),
        ('GAUNTLET_BUCKET_SECRET="hunter2', "line 3: write NAME=value"),
        ("hunter2", "line 3: write NAME=value"),
        ("GAUNTLET_NETUID=twelve", "GAUNTLET_NETUID"),
    ],
)
def test_a_wrong_dot_env_is_named_and_not_quoted(settings, line, message):
    Path(".env").write_text(f"BT_WALLET=a\n\n{line}\n")
    assert message in settings() and "hunter2" not in settings()


def test_the_example_file_is_read_and_names_a_test_network(settings):
    assert settings("--env-file", ROOT / ".env.example") == Settings(network="test", wallet="miner")


@pytest.mark.parametrize("form", logs.FORMATS)
def test_no_secret_or_escape_reaches_the_log(monkeypatch, form):
    monkeypatch.setenv("GAUNTLET_BUCKET_SECRET", "hunter2-write")
    monkeypatch.setenv("WANDB_API_KEY", "hunter2-wandb")
    logs.configure(Settings(log_format=form), "miner", stream := io.StringIO())
    log_event(
        "outage", "hunter2-write s3://id:hunter2-read@host/b {braces} \x1b[2J\nforged", "WARNING", loss=1.5
    )
    logger.opt(exception=ValueError("hunter2-wandb")).critical("Stopped")
    logger.debug("too quiet")
    text = stream.getvalue()
    assert (
        not re.search("hunter2|\x1b|\nforged|quiet", text)
        and "host/b {braces}" in text
        and "ValueError" in text
    )
    if form == "json":
        first, _ = map(json.loads, text.splitlines())
        assert (first["event"], first["figures"], first["level"]) == ("outage", {"loss": 1.5}, "WARNING")


def test_wandb_gets_the_numbers_and_nothing_else(monkeypatch):
    calls = []
    run = SimpleNamespace(log=calls.append, finish=lambda: calls.append("finished"))
    fake = SimpleNamespace(Settings=dict, Error=OSError, init=lambda **given: calls.append(given) or run)
    monkeypatch.setitem(sys.modules, "wandb", fake)
    with metrics.reporting(Settings(wandb="team/project"), "miner", "5Fabcdefgh"):
        log_event("window", "a message", window=3, model="abc")
    start, *rest = calls
    assert (start["entity"], start["project"], start["settings"]["console"]) == ("team", "project", "off")
    assert rest == [{"window": 3}, "finished"]
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="pip install"), metrics.reporting(Settings(wandb="p"), "miner", "5F"):
        pass


@pytest.mark.parametrize(
    ("precision", "trains", "bf16"),
    [("auto", True, True), ("auto", False, False), ("bf16", False, True), ("fp32", True, False)],
)
def test_on_a_gpu_only_a_miner_takes_bf16_unasked(monkeypatch, precision, trains, bf16):
    cuda = SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 1,
        device=lambda _: io.StringIO(),
        is_bf16_supported=lambda **_: True,
    )
    monkeypatch.setattr(
        "neurons.training.devices.torch", SimpleNamespace(cuda=cuda, version=SimpleNamespace(cuda="13"))
    )
    assert DeviceConfig.choose("auto", precision, trains=trains) == DeviceConfig("cuda", bf16)
    with pytest.raises(UserError, match="torch sees 1 GPUs"):
        DeviceConfig.choose("cuda:1", precision, trains=trains)


def parse(command, words):
    """As the program would, but without running anything."""
    context = None
    while hasattr(command, "get_command") and words and not words[0].startswith("-"):
        context = typer.Context(command, parent=context)
        _, command, words = command.resolve_command(context, words)
        assert command is not None
    assert not hasattr(command, "get_command")
    command.make_context("program", words, parent=context)


def documented(program):
    pattern = rf"^ *(?:\.venv/bin/)?{program} (.*)$"
    blocks = [block for page in PAGES.values() for block in re.findall(r"```sh\n(.*?)```", page, re.DOTALL)]
    return [
        shlex.split(line, comments=True)
        for block in blocks
        for line in re.findall(pattern, block, re.MULTILINE)
    ]


def test_the_installed_btcli_parses_every_command_that_we_give():
    from bittensor.cli.main import app as btcli

    from neurons.runtime.context import NodeContext

    command, context = (
        typer.main.get_command(btcli),
        NodeContext(Settings(network="test", netuid=1, wallet_path=Path("w"))),
    )
    hints = []
    for name, on_chain in ("checks.py", True), ("hotkey_file.py", False):
        source = (ROOT / "neurons/runtime" / name).read_text("utf-8")
        for words in re.findall(r"""btcli\(['"]([^'"]+)['"]\)""", source):
            hints.append(shlex.split(context.btcli(words, on_chain))[1:])
    assert len(hints) >= 5 and len(documented("btcli")) >= 10
    for words in *documented("btcli"), *hints:
        parse(command, words)
    with pytest.raises(Exception, match="No such option"):
        parse(command, ["subnets", "register", "--netuid", "1", "--wallet.name", "old"])


def test_every_documented_command_parses():
    assert len(documented("gauntlet")) >= 10
    for words in documented("gauntlet"):
        parse(typer.main.get_command(app), words)


def test_min_compute_follows_the_presets_in_the_templates_schema():
    text = (ROOT / "min_compute.yml").read_text("utf-8")
    assert text == min_compute.render()
    spec = yaml.safe_load(text)
    assert isinstance(spec["version"], str) and spec["network_spec"]["bandwidth"].keys() == {
        "download",
        "upload",
    }
    assert [list(spec["compute_spec"][role]) for role in ("miner", "validator")] == [
        ["cpu", "gpu", "memory", "storage", "os"]
    ] * 2
