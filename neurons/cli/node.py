"""`gauntlet miner` and `gauntlet validator`"""

import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

import filelock
from bittensor._transport.codec import is_valid_ss58_address
from loguru import logger

from gauntlet.policies import LATEST
from neurons import stopping
from neurons.errors import Caution, Outage, UserError, exit_code
from neurons.run import Run
from neurons.service import checks, logs, metrics
from neurons.service.settings import Settings
from neurons.service.station import Station

if TYPE_CHECKING:
    from neurons.service.roles import Role
    from neurons.training.workshop import Workshop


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
        with stopping.on_signals(), Station(settings) as station:
            if station.ranks.size > 1 and strategy != "honest":
                raise UserError("--strategy is only for a node of one process")
            if station.ranks.rank:
                _assist(station, role)
            else:
                _serve(station, role, None if slices == "auto" else int(slices), strategy)
    except stopping.Stopped as stop:
        logger.info("Stopped by {}", stop)
    except (UserError, Outage) as error:
        if settings.log_format.lower() != "json":
            raise
        logger.error("{}", error)
        raise SystemExit(exit_code(error)) from error
    except Exception as error:  # a bug; its traceback too must pass the filter for secrets
        logger.opt(exception=error).critical("Stopped by an error of our own; please report it")
        raise SystemExit(1) from error


def _assist(station: Station, role: str) -> None:
    """A rank other than the first. It opens no wallet, chain or bucket."""
    import torch

    from neurons.crew.workshop import joined

    if station.settings.threads:
        torch.set_num_threads(station.settings.threads)
    with joined(station.compute(role == "miner")) as workshop:
        workshop.crew.serve()


def _workshop(station: Station, role: str) -> "AbstractContextManager[Workshop]":
    from neurons.training.workshop import ALONE

    if station.ranks.size == 1:
        return nullcontext(ALONE)
    from neurons.crew.workshop import joined

    return joined(station.compute(role == "miner"))


def _serve(station: Station, role: str, slices: int | None, strategy: str) -> None:
    settings = station.settings
    station.require_subnet()
    cautions = _require(checks.QUICK, station, role)

    import torch  # only now, so that what is wrong is told within seconds

    from neurons.service import machine
    from neurons.service.driver import Driver
    from neurons.service.rehearsal import rehearse

    if settings.threads:
        torch.set_num_threads(settings.threads)
    cautions += _require(machine.QUICK, station, role)

    first = station.run

    def build(run: Run) -> "Role":
        if run is not first:
            station.run = run
            _require([c for c in (*checks.QUICK, *machine.QUICK) if "manifest" in c.needs], station, role)
        built = _build(station, role, slices, strategy, workshop)
        rehearse(built.node, workshop)
        return built

    with (
        _alone(station),
        metrics.reporting(settings, role, station.hotkey),
        _workshop(station, role) as workshop,
    ):
        compute, uid = station.compute(role == "miner"), station.graph.neurons[station.hotkey].uid
        logger.info(
            "{} {}, uid {} on subnet {}, {}", role.title(), station.hotkey, uid, station.netuid, compute
        )
        if workshop.ranks > 1:
            logger.info("The model is sharded over {} ranks", workshop.ranks)
        for caution in cautions:
            logger.warning("{}", caution[0].upper() + caution[1:])
        with compute.explaining_memory():
            Driver(station.finder, build, settings.run).serve(first)


def _require(wanted: Iterable[checks.Check], station: Station, role: str) -> list[str]:
    cautions = []
    for check in wanted:
        try:
            check.test(station, role)
        except Caution as caution:
            cautions.append(str(caution))
    return cautions


def _build(station: Station, role: str, slices: int | None, strategy: str, workshop: "Workshop") -> "Role":
    from neurons.local.strategies import STRATEGIES
    from neurons.service.roles import Means, Mining
    from neurons.service.validating import Validating

    means = Means(
        key=station.key,
        chain=station.chain,
        bucket=station.bucket,
        folder=station.folder,
        micro_batch=station.micro_batch(station.run),
        compute=station.compute(trains=role == "miner"),
        workshop=workshop,
        keep_windows=0 if station.settings.archive else station.settings.keep_windows,
    )
    if role == "validator":
        also = LATEST.get(station.settings.also_policy or "")
        return Validating(station.run, means, also, station.settings.standings_from)
    if strategy not in STRATEGIES:
        raise UserError(f"--strategy is {strategy!r}; choose from {', '.join(STRATEGIES)}")
    return Mining(station.run, means, slices, STRATEGIES[strategy])


@contextmanager
def _alone(station: Station) -> Iterator[None]:
    """Two nodes with one hotkey would overwrite each other's commitment."""
    lock = filelock.FileLock(station.folder / f"{station.chain.block_hash(0)[:8]}-{station.netuid}.lock")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout as error:
        raise UserError(
            f"a node with hotkey {station.hotkey} is already running here; stop it, or use another hotkey"
        ) from error
    try:
        yield
    finally:
        lock.release()
