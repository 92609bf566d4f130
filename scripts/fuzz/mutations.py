"""Changes to bytes, to JSON values and to JSON text."""

import base64
import copy
import json
import math
import re
import struct
from collections.abc import Iterator
from random import Random
from typing import Any

EDGES: list[int] = sorted(
    {2**n + step for n in (0, 1, 3, 6, 7, 8, 12, 16, 24, 31, 32, 53, 62, 63, 64) for step in (-1, 0, 1)}
)
FLOATS = [
    0.0,
    -0.0,
    5e-324,
    1e-300,
    1e-40,
    1e-9,
    0.5,
    1.0,
    -1.0,
    100.0,
    3e38,
    -3e38,
    1e300,
    1.7e308,
    -1.7e308,
]
FLOAT32S = [0.0, -0.0, 1e-45, 1e-30, 1.0, -1.0, 100.0, 3e38, -3e38, math.inf, math.nan]
STRINGS = [
    "",
    "0",
    "00" * 32,
    "z" * 64,
    "5" * 48,
    "\0",
    "\ud800",
    "é😀",
    "\x1b[2J",
    '"[{\\',
    "../..",
    "A" * 400,
]
OTHERS: list[Any] = [None, True, False, [], {}, [[]], [{}], [1.5], {"": None}, -1, 10**30, 10**400]
SPELLINGS = [b"NaN", b"-Infinity", b"1e999", b"-0", b"1E+2", b"01", b"9" * 5000, b"0." + b"1" * 500]
ARRAY = re.compile("(?=.*[A-Z+/=])([A-Za-z0-9+/]{4})+([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?")

Place = tuple[Any, Any]  # a list or dict, and a key of it


def havoc(rng: Random, data: bytes) -> bytes:
    out, at, span = bytearray(data), rng.randrange(len(data) + 1), rng.choice([1, 1, 2, 4, 8, 40])
    match rng.randrange(7):
        case 0 | 1 if at < len(out):
            out[at] ^= 1 << rng.randrange(8)
        case 2:
            out[at : at + span] = rng.randbytes(len(out[at : at + span]))
        case 3:
            out[at : at + span] = rng.choice([b"\0", b"\xff"]) * len(out[at : at + span])
        case 4:
            del out[at : at + span]
        case 5:
            del out[at:]
        case _:
            out[at:at] = rng.choice([rng.randbytes(span), bytes(span), data[:span]])
    return bytes(out)


def near(rng: Random, value: int, bits: int = 32) -> int:
    """Another value for an unsigned field."""
    return rng.choice([value - 1, value + 1, value // 2, 2 * value, rng.choice(EDGES)]) & ((1 << bits) - 1)


def changed(rng: Random, document: Any) -> Any:
    """A copy of a JSON object with a few changes, most of which keep the types."""
    document = copy.deepcopy(document)
    for _ in range(rng.choice([1, 1, 1, 2, 2, 5])):
        if places := list(_places(document)):
            _change(rng, places)
    return document


def spelled(rng: Random, value: Any) -> bytes:
    """As JSON: mostly canonical, or else as no writer of ours would put it."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":")).encode()
    numbers = list(re.finditer(rb'("\w+":)[0-9.]+', text))
    match rng.randrange(40):
        case 0:
            return json.dumps(value, indent=1).encode()
        case 1 | 2:
            return havoc(rng, text)
        case 3 | 4 | 5 if numbers:
            field, depth = rng.choice(numbers), rng.choice([20, 40, 300, 1500])
            new = rng.choice([rng.choice(SPELLINGS), b"[" * depth + b"]" * depth, b"0," + field[0]])
            return text[: field.end(1)] + new + text[field.end() :]
    return text


def _places(node: Any) -> Iterator[Place]:
    for key in list(node) if isinstance(node, dict) else range(min(len(node), 12)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


def _change(rng: Random, places: list[Place]) -> None:
    holder, key = rng.choice(places)
    match rng.randrange(16):
        case 0:
            del holder[key]
        case 1:
            holder[key] = copy.deepcopy(rng.choice([*OTHERS, *STRINGS]))
        case 2:
            other, its_key = rng.choice(places)
            holder[key] = copy.deepcopy(other[its_key])
        case 3 | 4 | 5:  # every field of that name, since one outlier is often outvoted
            value = _alike(rng, holder[key])
            for other, its_key in places:
                if its_key == key and isinstance(key, str):
                    other[key] = copy.deepcopy(value)
        case 6:  # every array at once, so that their lengths still agree
            times = rng.choice([0, 2, 2, 30, 300])
            for other, its_key in places:
                if raw := _array(other[its_key]):
                    other[its_key] = base64.b64encode((raw * times)[: 2**18]).decode()
        case _:
            holder[key] = _alike(rng, holder[key])


def _array(value: Any) -> bytes:
    """The float32s in it, if it is an array. A hotkey is base64 too, of 36 bytes."""
    is_array = isinstance(value, str) and len(value) != 48 and ARRAY.fullmatch(value)
    return raw if is_array and len(raw := base64.b64decode(value)) % 4 == 0 else b""


def _alike(rng: Random, value: Any) -> Any:
    if raw := _array(value):
        word, at = struct.pack("<f", rng.choice(FLOAT32S)), 4 * rng.randrange(len(raw) // 4)
        choices = [raw[:at] + word + raw[at + 4 :], word * (len(raw) // 4), raw[:at], havoc(rng, raw)]
        return base64.b64encode(rng.choice(choices)).decode()
    match value:
        case bool():
            return not value
        case int():
            return near(rng, value, 65)
        case float():
            return rng.choice([rng.choice(FLOATS), rng.choice(FLOATS), -value, value / 2, rng.random()])
        case str() if value and rng.random() < 0.8:
            at = rng.randrange(len(value))
            return value[:at] + rng.choice("0123456789abcdef") + value[at + 1 :]
        case list() if value:
            many = [rng.choice(value)] * (rng.choice([2, 2, 2, 50, 1100]) if len(value) < 50 else 1)
            return copy.deepcopy(rng.choice([[], value[1:], value[::-1], value[:1], value + many]))
        case dict():
            return rng.choice([{}, None, value | {rng.choice(STRINGS): 1}])
    return rng.choice([rng.choice(STRINGS), rng.choice(FLOATS), rng.choice(EDGES)])
