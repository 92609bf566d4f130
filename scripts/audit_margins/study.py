"""Plays a case, and audits its windows with the nodes' own code."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice

import torch

import sparseloco
from gauntlet import draws
from gauntlet.evidence import Errors
from gauntlet.policies.hardened import Hardened
from neurons.protocol.lr_schedule import window_rates
from neurons.protocol.manifest import Manifest
from neurons.training.devices import DeviceConfig
from neurons.training.factory import ONE_RANK
from neurons.training.repeat import ClaimedWindow, finish, repeat
from neurons.training.rounded_state import StateCodec
from neurons.training.trainer import Trainer
from scripts.audit_margins.cases import PAIRS, Case, Machine
from scripts.audit_margins.cheats import CHEATS, Task, honestly
from scripts.audit_margins.materials import Materials

RULES = Hardened()

Parts = Sequence[bytes]  # of a state; a fresh one has none


@dataclass(frozen=True)
class Result:
    case: str
    text: str
    seed: int
    window: int
    miner: str  # the name of an honest miner's pair, or of a cheat
    errors: Errors

    @property
    def is_honest(self) -> bool:
        return self.miner in PAIRS

    @property
    def fault(self) -> str | None:
        return RULES.fault(self.errors)


@dataclass(frozen=True)
class Work:
    task: Task
    start: Parts
    end: Parts
    losses: Sequence[float]
    payload: bytes


class Miner:
    def __init__(self, manifest: Manifest, machine: Machine) -> None:
        self.manifest = manifest
        self.machine = machine
        self.trainer = _trainer(manifest, machine)
        self.state: Parts = ()

    def restart(self) -> None:
        self.trainer = _trainer(self.manifest, self.machine)
        _load(self.trainer, self.state)

    def work(self, task: Task) -> Work:
        with _threads(self.machine):
            losses, payload = honestly(self.trainer, task)
            start, self.state = self.state, list(StateCodec(self.trainer).round())
        return Work(task, start, self.state, losses, payload)


class Validator:
    def __init__(self, manifest: Manifest, machine: Machine) -> None:
        self.machine = machine
        self.trainer = _trainer(manifest, machine)

    def audit(self, work: Work) -> Errors:
        """A node takes the miner's precision. Here a wrong one stands for a device that rounds otherwise."""
        claimed = ClaimedWindow(
            start=work.start.__getitem__ if work.start else None,
            end=work.end.__getitem__,
            losses=work.losses,
            bf16=self.machine.bf16,
            payload=sparseloco.Payload(work.payload, self.trainer.shards.layout),
        )
        task = work.task
        pieces = repeat(self.trainer, task.theta, task.batches, task.rates, claimed, RULES)
        with _threads(self.machine):
            return finish(pieces)

    def forge(self, honest: Work, cheat: str) -> Work:
        """A cheat at its best: it has the validator's own machine, and lists the true losses."""
        with _threads(self.machine):
            _load(self.trainer, honest.start)
            payload = CHEATS[cheat](self.trainer, honest.task)
            end = list(StateCodec(self.trainer).round())
        return Work(honest.task, honest.start, end, honest.losses, payload)


def play(name: str, case: Case, text: str, seed: int) -> Iterator[Result]:
    """The model follows the honest miners. Cheats start from the first one's state, and get its data."""
    own_seed = draws.number(str(seed), name)  # Cases that begin alike must not count one audit twice.
    materials = Materials.of(case, text, own_seed)
    manifest, theta, sequences = materials.manifest, materials.theta, materials.sequences
    miners = {pair: Miner(manifest, PAIRS[pair][0]) for pair in case.pairs}
    machines = {PAIRS[pair][1] for pair in case.pairs}
    validators = {machine: Validator(manifest, machine) for machine in machines}
    generator = torch.Generator().manual_seed(own_seed)
    first_cheat = int(torch.randint(len(case.cheats), (), generator=generator))
    cheats = islice(cycle(case.cheats), first_cheat, None)

    for window in range(case.windows):
        if case.amendment and window == case.windows // 2:
            manifest = _amended(manifest, *case.amendment)
        inner, outer = manifest.inner, manifest.outer
        steps = 1 + window % (inner.steps - 1) if case.is_short else inner.steps
        works = {}
        for pair, miner in miners.items():
            if case.restarts:
                miner.restart()
            batches = sequences[torch.randint(len(sequences), (steps, inner.batch), generator=generator)]
            works[pair] = miner.work(Task(theta, list(batches), window_rates(manifest, window), outer.k))

        if window >= case.first_audited:
            for pair, work in works.items():
                yield Result(name, text, seed, window, pair, validators[PAIRS[pair][1]].audit(work))
            validator = validators[PAIRS[case.pairs[0]][1]]
            for cheat in islice(cheats, case.cheats_per_window):
                errors = validator.audit(validator.forge(works[case.pairs[0]], cheat))
                yield Result(name, text, seed, window, cheat, errors)
        payloads = [work.payload for work in works.values()]
        sparseloco.apply(theta, payloads, outer.lr, clip=outer.clip, mean=outer.mean)


def _amended(manifest: Manifest, steps: int, k: int) -> Manifest:
    inner = manifest.inner.model_copy(update={"steps": steps})
    outer = manifest.outer.model_copy(update={"k": k})
    return manifest.model_copy(update={"inner": inner, "outer": outer})


def _trainer(manifest: Manifest, machine: Machine) -> Trainer:
    return ONE_RANK.for_miner(manifest, machine.micro_batch, DeviceConfig(bf16=machine.bf16))[0]


def _load(trainer: Trainer, state: Parts) -> None:
    trainer.reset()
    if state:
        for _ in StateCodec(trainer).load(state.__getitem__):
            pass


@contextmanager
def _threads(machine: Machine) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(machine.threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
