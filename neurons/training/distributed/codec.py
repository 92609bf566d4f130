"""How a collective call travels from rank 0 to the others: as JSON and raw bytes, with nothing pickled."""

import json
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache, partial
from itertools import count
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from neurons.protocol.manifest import Manifest
from neurons.training.devices import DeviceConfig
from sparseloco import Layout, Payload

Value = TypeVar("Value")


@dataclass(frozen=True)
class RankZeroOnly(Generic[Value]):
    """An argument that is not sent. On the other ranks, its value is None."""

    value: Value


class SharedParams(dict[str, Tensor]):
    """One rank's tensors. Unlike a plain dict it takes a weak reference, so it can be shared."""


class CallCodec:
    """A shared object travels as its number, which all ranks agree on because they share in the same order.

    The other ranks keep their counterpart until rank 0's object is garbage.
    """

    def __init__(self, device: str) -> None:
        self._device = device
        self._next_number = count()
        self._numbers: dict[int, int] = {}  # on rank 0, by `id`
        self._unused: list[int] = []  # on rank 0, the numbers that the others have yet to release
        self._objects: dict[int, object] = {}  # on the other ranks, by number

    def add_sent(self, value: object) -> None:
        self._numbers[id(value)] = next(self._next_number)
        weakref.finalize(value, lambda key: self._unused.append(self._numbers.pop(key)), id(value))

    def add_received(self, value: object) -> None:
        self._objects[next(self._next_number)] = value

    def take_unused(self) -> list[int]:
        # One at a time, since a finalizer may add to the list at any moment.
        return [self._unused.pop() for _ in range(len(self._unused))]

    def release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            del self._objects[number]

    def encode(
        self, target: object, method: str, args: Sequence[object], options: Mapping[str, object]
    ) -> list[bytes]:
        """The message, and then the bytes of its tensors and payloads."""
        blobs: list[bytes] = []
        message = {
            "method": method,
            "call": self._pack([target, args, list(options.items())], blobs),
            "unused": self.take_unused(),
        }
        return [json.dumps(message).encode(), *blobs]

    def decode(self, data: bytes, next_blob: Callable[[], bytes]) -> Callable[[], object]:
        """The call, on this rank's own objects."""
        message = json.loads(data)
        self.release(message["unused"])
        target, args, options = self._unpack(message["call"], next_blob)
        return partial(getattr(target, message["method"]), *args, **dict(options))

    def _pack(self, value: object, blobs: list[bytes]) -> object:
        if id(value) in self._numbers:
            return {"shared": self._numbers[id(value)]}
        match value:
            case None | bool() | int() | float() | str():
                return value
            case list() | tuple():
                return [self._pack(each, blobs) for each in value]
            case RankZeroOnly():
                return {"rank_zero_only": None}
            case Tensor() if not value.is_floating_point():
                blobs.append(value.to(torch.int64).contiguous().numpy().tobytes())
                return {"tokens": value.shape}
            case Payload():  # From now on it is shared, so that it is sent only once.
                self.add_sent(value)
                blobs.append(value.frame.data)
                return {"payload": self._pack(value.layout, blobs)}
            case Layout():
                return {"layout": json.dumps(value.shapes)}
            case Manifest():  # An amended one may start before block 0, and only rank 0 keeps time.
                timing = value.timing.model_copy(update={"start_block": 0})
                return {"manifest": value.model_copy(update={"timing": timing}).model_dump_json()}
            case DeviceConfig():
                return {"device_config": asdict(value)}
            case Path():
                return {"path": str(value)}
        raise TypeError(f"a {type(value).__name__} is not shared, and cannot be sent to the other ranks")

    def _unpack(self, value: Any, next_blob: Callable[[], bytes]) -> Any:
        match value:
            case list():
                return [self._unpack(each, next_blob) for each in value]
            case {"shared": number}:
                return self._objects[number]
            case {"rank_zero_only": None}:
                return RankZeroOnly(None)
            case {"tokens": shape}:
                return torch.frombuffer(bytearray(next_blob()), dtype=torch.int64).view(shape)
            case {"payload": layout}:
                payload = Payload(next_blob(), self._unpack(layout, next_blob))
                self.add_received(payload)
                return payload
            case {"layout": shapes}:
                return _layout(shapes)
            case {"manifest": text}:
                return Manifest.model_validate_json(text)
            case {"device_config": settings}:  # Each rank has a device of its own.
                return DeviceConfig(**settings | {"device": self._device})
            case {"path": text}:
                return Path(text)
        return value


@lru_cache(maxsize=1)
def _layout(shapes: str) -> Layout:
    return Layout(json.loads(shapes))
