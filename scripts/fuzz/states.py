"""A miner's committed state, as an audit meets it: its index, and parts that the miner is free to choose."""

import math
import struct
from random import Random
from types import SimpleNamespace

import torch
from torch import Tensor, nn

from gauntlet.audit import AuditRules
from neurons.common.errors import FormatError
from neurons.protocol.documents import sha256
from neurons.protocol.states import StateIndex
from neurons.training.repeat import ClaimedWindow, finish, repeat
from neurons.training.rounded_state import StateCodec
from neurons.training.trainer import Trainer
from sparseloco import Payload

from .documents import OPTIONS, RUNS, Parser, manifest_of, require_rewritable
from .mutations import FLOAT32S, changed, havoc, spelled
from .target import Use, require

VOCABULARY, WIDTH = 24, 8
RATES = 1e-2, 1e-2
ALLOWANCE_BYTES = 2**20

Parts = tuple[list[bytes], list[bytes]]  # of the states before and after a window


class Indexes(Parser):
    def __init__(self) -> None:
        self.body = StateIndex(parts=(sha256(b"a"), sha256(b"b")), losses=(3.5, 3.25, 3.0)).body()

    def mutate(self, rng: Random) -> tuple[bytes, None]:
        return spelled(rng, changed(rng, self.body)), None

    def parse(self, case: tuple[bytes, None]) -> Use:
        index = StateIndex.decode(case[0])

        def use() -> None:
            require_rewritable(index)
            require(all(map(math.isfinite, index.losses)), "a loss is not finite")

        return use


class _Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList([nn.Linear(WIDTH, WIDTH)])  # Muon steps only what is in a list of blocks.
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, input_ids: Tensor, use_cache: bool) -> SimpleNamespace:
        return SimpleNamespace(logits=self.head(self.blocks[0](self.embedding(input_ids))))


class StateParts:
    """Any bytes of the right length must give an audit a result, with no exception from a step."""

    refusal: type[Exception] = FormatError

    def __init__(self, muon: bool) -> None:
        torch.manual_seed(0)
        self.trainer = Trainer(_Model(), manifest_of(OPTIONS if muon else RUNS[0]).doc, micro_batch=4)
        self.codec = StateCodec(self.trainer)
        self.theta = {name: param.clone() for name, param in self.trainer.params.items()}
        self.batches = list(torch.randint(VOCABULARY, (len(RATES), 4, 6)))
        start, *_ = self._honest_window()
        end, self.losses, self.payload = self._honest_window()
        self.valid = start, end
        require(self.parse(self.valid)() == "passed", "an honest window fails its audit")

    def mutate(self, rng: Random) -> Parts:
        start, end = map(list, self.valid)
        for parts in rng.choice([[start], [start], [end], [start, end]]):
            number = rng.randrange(len(parts))
            parts[number] = _part(rng, parts[number])
        return start, end

    def parse(self, case: Parts) -> Use:
        for parts in case:
            for number, part in enumerate(parts):
                for _, tensors in self.codec.decode(number, part):
                    require(all(t.isfinite().all() for t in tensors.values()), "a value is not finite")

        def use() -> str:
            start, end = case
            claimed = ClaimedWindow(
                start=start.__getitem__, end=end.__getitem__, losses=self.losses, payload=self.payload
            )
            # No loss ends it early, so that every step and comparison meets these bytes.
            rules = AuditRules().model_copy(update={"tolerance": math.inf})
            pieces = repeat(self.trainer, self.theta, self.batches, RATES, claimed, rules)
            return AuditRules().fault(finish(pieces)) or "passed"

        return use

    def allowance(self, case: Parts) -> int:
        return ALLOWANCE_BYTES

    def _honest_window(self) -> tuple[list[bytes], list[float], Payload]:
        trainer = self.trainer
        losses = trainer.inner_steps(self.theta, self.batches, RATES)
        payload = trainer.compress(trainer.pseudo_gradient(self.theta), trainer.manifest.outer.k)
        return list(self.codec.round()), losses, Payload(payload, trainer.shards.layout)


def _part(rng: Random, part: bytes) -> bytes:
    word = struct.pack("<f", rng.choice(FLOAT32S))
    match rng.randrange(6):
        case 0:
            return rng.randbytes(len(part))
        case 1:
            return (rng.choice([word, b"\x7f", b"\x80", b"\xff"]) * len(part))[: len(part)]
        case 2 | 3:  # Some of these fall on a block's scale, or on the count of steps.
            out = bytearray(part)
            for at in rng.sample(range(0, len(part) - 3, 4), rng.choice([1, 10, 100])):
                out[at : at + 4] = word
            return bytes(out)
    return havoc(rng, part)
