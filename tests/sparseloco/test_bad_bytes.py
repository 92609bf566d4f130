import math
import random
import struct

import numpy as np
import pytest

import sparseloco
from sparseloco import rice, wire
from tests.sparseloco.inputs import BACKENDS, bits, tensors, with_checksum

SHAPES = {"a": (70, 100), "b": (300,), "c": ()}
GOOD = sparseloco.Compressor(SHAPES).compress(tensors(SHAPES))


def patched(offset, form, value):
    data = bytearray(GOOD)
    struct.pack_into(form, data, offset, value)
    return with_checksum(data)


def sending(positions):
    """A payload that is well coded, whatever its positions in tensor a."""
    body = rice.encode(
        np.array(positions), np.zeros(len(positions), int), wire.rice_bits(7000, len(positions))
    )
    coded = wire.Coded(len(positions), 1.0, 2.0, body)
    return wire.pack(sparseloco.Layout(SHAPES), 64, [coded, wire.EMPTY, wire.EMPTY])


BAD = {
    "too few for a header": b"",
    "not a SparseLoCo payload": b"\x80\x04\x95\x1d\x00\x00\x00\x00\x00\x00\x00\x8c\x05posix\x94",  # a pickle
    "format 2 is unknown": patched(4, "<H", 2),
    "k is 0": patched(6, "<H", 0),
    "more values than k=8 allows": patched(6, "<H", 8),
    "other tensor names or shapes": sparseloco.Compressor({"a": (5,)}).compress(tensors({"a": (5,)})),
    "too few for the directory": GOOD[:30],
    f"but has {len(GOOD) - 1}": GOOD[:-1],
    f"but has {len(GOOD) + 1}": GOOD + b"\0",
    "declares 42949": patched(20, "<I", 2**32 - 1),
    "checksum": GOOD[:100] + bytes([GOOD[100] ^ 1]) + GOOD[101:],
    "more values than k=64 allows": patched(16, "<I", 2**32 - 1),
    "does not fit its count": patched(16, "<I", 1),
    "too many for a tile": sending(range(65)),
    "outside it": sending([5, 7000]),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("cause", BAD)
def test_bad_bytes_name_their_cause_and_change_nothing(cause, backend):
    params = tensors(SHAPES)
    with pytest.raises(sparseloco.PayloadError, match=cause):
        sparseloco.apply(params, [GOOD, BAD[cause]], backend=backend)
    assert bits(params) == bits(tensors(SHAPES))
    with pytest.raises(sparseloco.PayloadError, match=cause):
        sparseloco.decompress(BAD[cause], SHAPES, backend=backend)


def test_a_full_tile_and_the_last_position_are_valid():
    dense = sparseloco.decompress(sending([*range(64), 6999]), SHAPES)["a"]
    assert dense.nonzero().tolist() == [*([0, col] for col in range(64)), [69, 99]]


@pytest.mark.parametrize("offset", [24, 28])
@pytest.mark.parametrize("level", [math.nan, math.inf, -1.0, 0.0, 1e-40, 1e30])
def test_bad_levels(offset, level):
    with pytest.raises(sparseloco.PayloadError, match="levels"):
        sparseloco.decompress(patched(offset, "<f", level), SHAPES)


def test_every_cut_and_every_flipped_bit_is_refused():
    layout = sparseloco.Layout(SHAPES)
    for i in range(len(GOOD)):
        for data in (GOOD[:i], *(GOOD[:i] + bytes([GOOD[i] ^ 1 << b]) + GOOD[i + 1 :] for b in range(8))):
            with pytest.raises(sparseloco.PayloadError):
                sparseloco.Payload(data, layout)


def test_both_decoders_treat_mutated_payloads_alike():
    rng, accepted = random.Random(0), 0
    for _ in range(2000):
        data = bytearray(GOOD)
        for _ in range(rng.choice([1, 1, 2, 8])):
            data[rng.randrange(6, len(data))] ^= rng.choice([1 << rng.randrange(8), rng.randrange(256)])
        outcomes = []
        for backend in BACKENDS:
            params = tensors(SHAPES, kind="zeros")
            try:
                sparseloco.apply(params, [with_checksum(data)], backend=backend)
            except sparseloco.PayloadError as error:
                outcomes.append(str(error))
            else:
                assert all(param.isfinite().all() for param in params.values())
                outcomes.append(bits(params))
        assert outcomes[0] == outcomes[1]
        accepted += isinstance(outcomes[0], dict)
    assert 100 < accepted < 1900
