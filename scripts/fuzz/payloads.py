"""Payloads, through the compiled decoder with its bounds checked, and on a share through the reference."""

import math
import zlib
from dataclasses import dataclass
from random import Random
from typing import get_args

import numpy as np
import torch
from torch import Tensor

import sparseloco
from sparseloco import Layout, Payload, PayloadError, rice, wire
from sparseloco.aggregate import Mean
from sparseloco.backends import BackendName
from sparseloco.kernels import decoding
from sparseloco.layout import TILE, Segment, kept

from .mutations import havoc, near
from .target import Use, require

# With how often each is drawn. The last has two segments, and takes the longest.
LAYOUTS: list[tuple[dict[str, tuple[int, ...]], int]] = [
    ({"ragged": (66, 70), "vector": (130,), "scalar": ()}, 20),
    ({"tile": (64, 64)}, 20),
    ({"empty": (0, 5), "few": (7,)}, 10),
    ({"column": (200, 1), "row": (1, 200)}, 15),
    ({"experts": (3, 23, 65)}, 20),
    ({"long": (2 * TILE + 1,)}, 20),
    ({"two segments": (4100, 65)}, 1),
]
KS = [1, 8, 64, 256, TILE]
LEVELS = [0.0, -0.0, -1.0, 1e-40, 2.0**-65, wire.MIN_LEVEL, wire.MAX_LEVEL, 2.0**41, math.inf, math.nan]
COMPARED = 1 / 32
BYTES_A_VALUE, FIXED_BYTES = 96, 2**16  # for each value of the layout, since at the largest k all are sent


@dataclass(frozen=True)
class Seed:
    layout: Layout
    k: int
    segments: list[wire.Coded]
    sound: Payload


@dataclass(frozen=True)
class Case:
    seed: Seed
    data: bytes
    compared: bool
    mean: Mean


class Payloads:
    refusal: type[Exception] = PayloadError

    def __init__(self) -> None:
        _require_checked_bounds()
        rng, self.seeds = Random(0), list[Seed]()
        for shapes, weight in LAYOUTS:
            layout = Layout(shapes)
            for k in KS:
                for fill in 1.0, 0.3:
                    segments = [_coded(rng, s, _positions(rng, s, k, fill)) for s in layout.segments]
                    seed = Seed(layout, k, segments, Payload(wire.pack(layout, k, segments), layout))
                    self.seeds += [seed] * (weight if k < TILE else -(-weight // 5))
        for mean in get_args(Mean):  # compile now, outside any case's time and memory
            self.parse(Case(self.seeds[0], self.seeds[0].sound.frame.data, True, mean))()

    def mutate(self, rng: Random) -> Case:
        seed = rng.choice(self.seeds)
        data = original = seed.sound.frame.data
        while data == original:
            data = _mutated(rng, seed)
        return Case(seed, data, rng.random() < COMPARED, rng.choice(get_args(Mean)))

    def parse(self, case: Case) -> Use:
        layout = case.seed.layout
        try:
            payload = Payload(case.data, layout, backend="fused")
        except PayloadError as error:
            if case.compared:
                _require_refused_alike(case, str(error))
            raise

        def use() -> str | None:
            require(len(case.data) <= sparseloco.max_payload_bytes(layout, payload.k), "it is too long")
            results = _results(case, payload, "fused")
            if not case.compared:
                return None
            plain = Payload(case.data, layout, backend="reference")
            require(results == _results(case, plain, "reference"), "the reference gives other bits")
            return "the same bits as the reference"

        return use

    def allowance(self, case: Case) -> int:
        backends = 1 + case.compared  # the results of both are held at once
        return FIXED_BYTES + backends * BYTES_A_VALUE * int(case.seed.layout.sizes.sum())


def _require_checked_bounds() -> None:
    """This reads one byte before a slice, through the intrinsic. It is harmless if nothing stops it."""
    try:
        decoding._word(np.frombuffer(bytes(32), np.uint8)[8:], -1)
    except IndexError:
        return
    raise RuntimeError("the kernels do not check their bounds; run `python -m scripts.fuzz`")


def _results(case: Case, payload: Payload, backend: BackendName) -> list[object]:
    layout, results = payload.layout, list[object]([payload.norms, payload.magnitudes, payload.count])
    dense = sparseloco.decompress(case.data, layout.shapes, backend=backend)
    for name, tensor in dense.items():
        index, value = (part.numpy() for part in payload.sparse(name))
        require(np.count_nonzero(tensor.numpy()) == len(index), "a position is repeated")
        norm = math.sqrt(np.square(value, dtype=np.float64).sum())
        require(math.isclose(norm, payload.norms[name], rel_tol=1e-9), "a norm is not that of the values")
        results += index.tobytes(), value.tobytes()
    for clip in False, True:
        both = [case.seed.sound, payload]
        sparseloco.apply(dense, both, 0.7, clip=clip, mean=case.mean, backend=backend)
        require(all(np.isfinite(param.numpy()).all() for param in dense.values()), "a step is not finite")
        results += _bits(dense)
    return results


def _require_refused_alike(case: Case, reason: str) -> None:
    params = {name: torch.ones(shape) for name, shape in case.seed.layout.shapes.items()}
    before, reasons = _bits(params), []
    for backend in "fused", "reference":
        try:
            sparseloco.apply(params, [case.seed.sound, case.data], backend=backend)
        except PayloadError as error:
            reasons.append(str(error))
    require(reasons == [reason, reason], "the reference does not refuse it alike")
    require(_bits(params) == before, "a refused payload changed the parameters")


def _bits(tensors: dict[str, Tensor]) -> list[bytes]:
    return [tensor.numpy().tobytes() for tensor in tensors.values()]


def _positions(rng: Random, segment: Segment, k: int, fill: float) -> list[int]:
    tiles = zip(segment.tiles.first.tolist(), segment.tiles.size.tolist(), strict=True)
    spans = [(range(first, first + size), round(fill * kept(k, size))) for first, size in tiles]
    return sorted(position for span, count in spans for position in rng.sample(span, count))


def _coded(rng: Random, segment: Segment, positions: list[int]) -> wire.Coded:
    if not positions:
        return wire.EMPTY
    codes = np.frombuffer(rng.randbytes(len(positions)), np.uint8).astype(np.int64) & 3
    body = rice.encode(np.array(positions), codes, int(wire.rice_bits(segment.size, len(positions))))
    return wire.Coded(len(positions), 0.25, 1.5, body)


def _mutated(rng: Random, seed: Seed) -> bytes:
    segments = list(seed.segments)
    for _ in range(rng.choice([0, 1, 1, 1, 1, 2, 3])):
        number = rng.randrange(len(segments))
        segments[number] = _segment(rng, seed, seed.layout.segments[number], segments[number])
    data = wire.pack(seed.layout, near(rng, seed.k, 16) if rng.random() < 0.05 else seed.k, segments)
    if segments == seed.segments or rng.random() < 0.05:
        front = rng.choice([len(data) - 4, wire.HEADER.size + wire.ENTRY.itemsize * len(segments)])
        data = havoc(rng, data[:front]) + data[front:]
        if rng.random() < 0.9:
            data = data[:-4] + wire.CHECKSUM.pack(zlib.crc32(data[:-4]))
    return data


def _segment(rng: Random, seed: Seed, segment: Segment, coded: wire.Coded) -> wire.Coded:
    body, count = coded.body, min(coded.values, 300)
    match rng.randrange(12):
        case 0:
            return coded._replace(values=near(rng, coded.values))
        case 1:
            low, high = (rng.choice([level, rng.choice(LEVELS)]) for level in (coded.low, coded.high))
            return coded._replace(low=low, high=high)
        case 2:
            return rng.choice([wire.EMPTY, *rng.choice([seed.segments, [coded._replace(body=body * 2)]])])
        case 3 | 4:  # well coded, and crowded around the edge of a tile or of the segment
            edge = rng.choice([*segment.tiles.first.tolist(), segment.size, segment.size])
            count = max(rng.choice([1, 2, count, kept(min(seed.k, 256), TILE) + rng.randrange(-1, 2)]), 1)
            first = max(edge - rng.choice([0, 1, count // 2, count - 1, count]), 0)
            return _coded(rng, segment, list(range(first, first + count)))
        case 5:  # well coded, and spread past the end
            end = segment.size + rng.choice([1, 2, 64, segment.size // 8])
            return _coded(rng, segment, sorted(rng.sample(range(end), min(count, end))))
        case 6 if 0 < coded.values <= segment.size:  # any low parts, under sound high parts
            fields = coded.values * (int(wire.rice_bits(segment.size, coded.values)) + 2) // 8
            return coded._replace(body=rng.choice([rng.randbytes(fields), b"\xff" * fields]) + body[fields:])
        case 7 | 8:  # the unary part, whose ones count the values
            cut = max(len(body) - rng.choice([1, 2, 8, 9, len(body) // 5]), 0)
            return coded._replace(body=body[:cut] + havoc(rng, body[cut:]))
        case 9:
            return coded._replace(body=rng.choice([rng.randbytes(len(body)), b"\xff" * len(body)]))
    return coded._replace(body=havoc(rng, body))
