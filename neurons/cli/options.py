"""The options that several commands share, each with its variable. They reach a command as `Settings`."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import typer

from neurons.runtime.settings import KEY_VARIABLES, Settings

Command = Callable[..., None]
Group = dict[str, Any]

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and all else on standard error.")]
VARIABLES = {*KEY_VARIABLES.values(), "GAUNTLET_MINIO", "GAUNTLET_METADATA"}  # `option` adds the rest


def option(flags: str, variable: str | None, metavar: str | None, text: str, **more: Any) -> Any:
    names = variable.split() if variable else None
    VARIABLES.update(names or ())
    return typer.Option(*flags.split(), envvar=names, metavar=metavar, help=text, **more)


# The dotted flags are those of the old subnet template.
CHAIN: Group = {
    "network": option(
        "--network -n --subtensor.network", "BT_NETWORK", "NAME", "test, finney or a wss:// URL. No default."
    ),
    "chain_endpoint": option("--subtensor.chain_endpoint", None, "URL", "Takes the place of --network."),
    "netuid": option("--netuid", "GAUNTLET_NETUID", "N", "The subnet.", min=0, max=65535),
    "rpc_rate": option(
        "--rpc-rate",
        "GAUNTLET_RPC_RATE",
        "N",
        "Requests a second to the chain; 0 is no limit.  [default: 1, or 0 for a chain on this machine]",
        min=0,
        max=1e6,
    ),
    "local_buckets": option(
        "--local-buckets",
        "GAUNTLET_LOCAL_BUCKETS",
        None,
        "Allow buckets on this machine: local networks only.",
    ),
}
WALLET: Group = {
    "wallet": option("--wallet -w --wallet.name", "BT_WALLET BT_WALLET_NAME", "NAME", "The wallet."),
    "wallet_hotkey": option("--wallet-hotkey -H --wallet.hotkey", "BT_WALLET_HOTKEY", "NAME", "Its hotkey."),
    "wallet_path": option("--wallet-path --wallet.path", "BT_WALLET_PATH", "DIR", "Where wallets are."),
}
BUCKET: Group = {
    "bucket": option(
        "--bucket",
        "GAUNTLET_BUCKET",
        "NAME",
        "Your bucket. Its key comes only from GAUNTLET_BUCKET_KEY_ID and GAUNTLET_BUCKET_SECRET.",
    ),
    "bucket_endpoint": option(
        "--bucket-endpoint", "GAUNTLET_BUCKET_ENDPOINT", "URL", "Its S3 endpoint, unless it is on Amazon."
    ),
    "bucket_region": option("--bucket-region", "GAUNTLET_BUCKET_REGION", "NAME", "Its region."),
    "bucket_public_url": option(
        "--bucket-public-url",
        "GAUNTLET_BUCKET_PUBLIC_URL",
        "URL",
        "Where anyone can read it. Or set GAUNTLET_BUCKET_READ_KEY_ID and GAUNTLET_BUCKET_READ_SECRET.",
    ),
}
RUN: Group = {
    "run": option("--run", "GAUNTLET_RUN", "ID[@ADDRESS]", "This run, and not the owner's current one.")
}
MACHINE: Group = {
    "state_dir": option(
        "--state-dir", "GAUNTLET_STATE_DIR", "DIR", "For a miner's state or a validator's records."
    ),
    "device": option("--device --neuron.device", "GAUNTLET_DEVICE", "NAME", "auto, cpu, cuda or cuda:N."),
    "precision": option(
        "--precision", "GAUNTLET_PRECISION", "NAME", "fp32, bf16, or auto: bf16 for a miner on a GPU."
    ),
    "micro_batch": option(
        "--micro-batch",
        "GAUNTLET_MICRO_BATCH",
        "N",
        "Sequences in one pass; gradients accumulate. By default, 4,096 tokens' worth, up to 16.",
        min=1,
    ),
    "threads": option("--threads", "GAUNTLET_THREADS", "N", "CPU threads. By default, all.", min=1, max=4096),
    "activation_checkpointing": option(
        "--activation-checkpointing",
        "GAUNTLET_ACTIVATION_CHECKPOINTING",
        None,
        "Save memory by computing each layer again in the backward pass.",
    ),
    "compile": option("--compile", "GAUNTLET_COMPILE", None, "Run each layer through torch.compile."),
    "error_feedback_on_host": option(
        "--error-feedback-on-host",
        "GAUNTLET_ERROR_FEEDBACK_ON_HOST",
        None,
        "Keep a miner's error feedback off the GPU, and compress on the CPU.",
    ),
}
SERVICE: Group = {
    "keep_windows": option(
        "--keep-windows", "GAUNTLET_KEEP_WINDOWS", "N", "Delete updates older than this; 0 keeps all.", min=0
    ),
    "archive": option(
        "--archive", "GAUNTLET_ARCHIVE", None, "Delete nothing, so that all can be recomputed."
    ),
    "axon": option(
        "--axon.port --axon.ip --axon.external_ip --axon.external_port", None, None, "", hidden=True
    ),
    "log_level": option("--log-level", "GAUNTLET_LOG_LEVEL", "LEVEL", "debug, info, warning or error."),
    "log_format": option("--log-format", "GAUNTLET_LOG_FORMAT", "FORMAT", "text or json."),
    "debug": option("--logging.debug --logging.trace", None, None, "The same as --log-level debug."),
    "info": option("--logging.info", None, None, "The default.", hidden=True),
    "metrics_port": option(
        "--metrics-port", "GAUNTLET_METRICS_PORT", "PORT", "Serve Prometheus metrics.", min=0, max=65535
    ),
    "metrics_host": option("--metrics-host", "GAUNTLET_METRICS_HOST", "HOST", "On this address."),
    "wandb": option("--wandb", "GAUNTLET_WANDB", "[ENTITY/]PROJECT", "Also send the metrics to W&B."),
}
VALIDATOR: Group = {
    "also_policy": option("--also-policy", "GAUNTLET_ALSO_POLICY", "P", "Record what this policy needs too."),
    "standings_from": option(
        "--standings-from",
        "GAUNTLET_STANDINGS_FROM",
        "HOTKEY",
        "With no records of the run yet, begin from this validator's standings.",
    ),
}
NODE = CHAIN | WALLET | BUCKET | RUN | MACHINE


def _load_env(context: typer.Context, path: Path | None) -> None:
    if not context.resilient_parsing:
        from neurons.cli import environment

        environment.load(path, VARIABLES)


# Eager, so that the file is read before any other option looks at its variable.
ENV_FILE = typer.Option(
    "--env-file", metavar="FILE", is_eager=True, callback=_load_env, help="Variables.  [default: ./.env]"
)


def sharing(group: Group) -> Callable[[Command], Command]:
    """Show a command to typer with the group's options in place of its first parameter."""
    hints, keyword = get_type_hints(Settings), inspect.Parameter.KEYWORD_ONLY
    shared = [
        inspect.Parameter(
            name, keyword, default=getattr(Settings, name), annotation=Annotated[hints[name], info]
        )
        for name, info in group.items()
    ]
    env_file = inspect.Parameter(
        "env_file", keyword, default=None, annotation=Annotated[Path | None, ENV_FILE]
    )

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def call(env_file: Path | None, **given: Any) -> None:
            command(Settings(**{name: given.pop(name) for name in group}), **given)

        parameters = [*list(inspect.signature(command).parameters.values())[1:], env_file, *shared]
        call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return call

    return decorate
