"""`gauntlet miner` and `gauntlet validator`"""

import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

import filelock
from bittensor._transport.codec import is_valid_ss58_address
from loguru import logger

from gauntlet.policies import LATEST
from neurons.common import signals
from neurons.common.errors import Caution, Outage, UserError, exit_code
from neurons.protocol.run import Run
from neurons.runtime import checks, logs, metrics
from neurons.runtime.context import NodeContext
from neurons.runtime.settings import Settings

if TYPE_CHECKING:
    from neurons.node.base import Node
    from neurons.training.factory import ModelFactory


def command(settings: Settings, role: str, slices: str = "auto", strategy: str = "honest") -> None:
    if not re.fullmatch("auto|[1-9][0-9]{0,5}", slices):
        raise UserError(f"--slices is {slices!r}; give auto, or a whole number from 1")
    if strategy != "honest" and not settings.local_buckets:
        raise UserError("--strategy is only for local networks")
    if settings.also_policy not in (None, *LATEST):
        raise UserError(f"--also-policy is {settings.also_policy!r}; choose {' or '.join(LATEST)}")
    if settings.standings_from and not is_valid_ss58_address(settings.standings_from):
        raise UserError(
            "--standings-from takes a validator's whole hotkey; `gauntlet status --json` lists them"
        )
    logs.configure(settings, role)
    try:
        with signals.on_signals(), NodeContext(settings) as context:
            if context.ranks.size > 1 and strategy != "honest":
                raise UserError("--strategy is only for a node of one process")
            if context.ranks.rank:
                _assist(context, role)
            else:
                _serve(context, role, None if slices == "auto" else int(slices), strategy)
    except signals.Stopped as stop:
        logger.info("Stopped by {}", stop)
    except (UserError, Outage) as error:
        if settings.log_format.lower() != "json":
            raise
        logger.error("{}", error)
        raise SystemExit(exit_code(error)) from error
    except Exception as error:  # a bug; its traceback too must pass the filter for secrets
        logger.opt(exception=error).critical("Stopped by an error of our own; please report it")
        raise SystemExit(1) from error


def _assist(context: NodeContext, role: str) -> None:
    """A rank other than the first. It opens no wallet, chain or bucket."""
    import torch

    from neurons.training.distributed.workshop import joined

    if context.settings.threads:
        torch.set_num_threads(context.settings.threads)
    with joined(context.device_config(role == "miner")) as factory:
        factory.crew.serve()


def _factory(context: NodeContext, role: str) -> "AbstractContextManager[ModelFactory]":
    from neurons.training.factory import ONE_RANK

    if context.ranks.size == 1:
        return nullcontext(ONE_RANK)
    from neurons.training.distributed.workshop import joined

    return joined(context.device_config(role == "miner"))


def _serve(context: NodeContext, role: str, slices: int | None, strategy: str) -> None:
    settings = context.settings
    context.require_subnet()
    cautions = _require(checks.QUICK, context, role)

    import torch  # only now, so that what is wrong is told within seconds

    from neurons.runtime import machine
    from neurons.runtime.driver import Driver
    from neurons.runtime.warm_up import warm_up

    if settings.threads:
        torch.set_num_threads(settings.threads)
    cautions += _require(machine.QUICK, context, role)

    first = context.run

    def build(run: Run) -> "Node":
        if run is not first:
            context.run = run
            _require([c for c in (*checks.QUICK, *machine.QUICK) if "manifest" in c.needs], context, role)
        built = _build(context, role, slices, strategy, factory)
        warm_up(built)
        return built

    with (
        _alone(context),
        metrics.reporting(settings, role, context.hotkey),
        _factory(context, role) as factory,
    ):
        device_config, uid = context.device_config(role == "miner"), context.graph.neurons[context.hotkey].uid
        logger.info(
            "{} {}, uid {} on subnet {}, {}", role.title(), context.hotkey, uid, context.netuid, device_config
        )
        if factory.ranks > 1:
            logger.info("The model is sharded over {} ranks", factory.ranks)
        for caution in cautions:
            logger.warning("{}", caution[0].upper() + caution[1:])
        with device_config.explaining_memory():
            Driver(context.finder, build, settings.run).serve(first)


def _require(wanted: Iterable[checks.Check], context: NodeContext, role: str) -> list[str]:
    cautions = []
    for check in wanted:
        try:
            check.test(context, role)
        except Caution as caution:
            cautions.append(str(caution))
    return cautions


def _build(
    context: NodeContext, role: str, slices: int | None, strategy: str, factory: "ModelFactory"
) -> "Node":
    from neurons.miner import Miner
    from neurons.node.resources import NodeResources
    from neurons.validator import Validator

    settings = context.settings
    resources = NodeResources(
        key=context.key,
        chain=context.chain,
        store=context.bucket,
        state_dir=context.folder,
        factory=factory,
        device_config=context.device_config(trains=role == "miner"),
        micro_batch=context.micro_batch(context.run),
        keep_windows=0 if settings.archive else settings.keep_windows,
    )
    if role == "validator":
        return Validator(
            context.run, resources, LATEST.get(settings.also_policy or ""), settings.standings_from
        )
    if strategy == "honest":
        return Miner(context.run, resources, slices)

    from neurons.arena.strategies import STRATEGIES

    if strategy not in STRATEGIES:
        raise UserError(f"--strategy is {strategy!r}; choose from {', '.join(STRATEGIES)}")
    return STRATEGIES[strategy](context.run, resources, slices)


@contextmanager
def _alone(context: NodeContext) -> Iterator[None]:
    """Two nodes with one hotkey would overwrite each other's commitment."""
    lock = filelock.FileLock(context.folder / f"{context.chain.block_hash(0)[:8]}-{context.netuid}.lock")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout as error:
        raise UserError(
            f"a node with hotkey {context.hotkey} is already running here; stop it, or use another hotkey"
        ) from error
    try:
        yield
    finally:
        lock.release()
