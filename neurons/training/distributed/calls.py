"""Rank 0's calls, repeated on every rank. They travel as JSON and raw bytes, and nothing is pickled."""

import json
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import wraps
from itertools import count
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

import sparseloco
from neurons.common.errors import Outage
from neurons.common.signals import defer_signals
from neurons.protocol.manifest import Manifest
from sparseloco.sharded import broadcast_bytes

IDLE = timedelta(days=3650)  # the others wait for rank 0 through any outage; if it dies, its sockets close

Args = ParamSpec("Args")
Result = TypeVar("Result")


class RankFailed(RuntimeError):
    """A call was left half done, so the ranks may be at different places. The node must exit."""


class Member(Protocol):
    @property
    def crew(self) -> "Crew": ...


M = TypeVar("M", bound=Member)


def together(method: Callable[Concatenate[M, Args], Result]) -> Callable[Concatenate[M, Args], Result]:
    """Called on rank 0, it runs on every rank. It must do no I/O that can fail on one alone."""

    @wraps(method)
    def call(self: M, /, *args: Args.args, **options: Args.kwargs) -> Result:
        assert not options, "arguments travel by position"
        return self.crew.call(self, method.__name__, args, lambda: method(self, *args, **options))

    return call


class Crew:
    """`shared` holds, under the same names on every rank, the objects that calls may be made on or name."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.group = dist.new_group(backend="gloo", timeout=IDLE)  # for what lies on the host
        self.shared: dict[str, object] = {}
        self.layout: sparseloco.Layout | None = None
        self.failed = self._calling = False
        self._numbers = weakref.WeakKeyDictionary[sparseloco.Payload, int]()  # of those that were sent
        self._next_number, self._dropped = count(), list[int]()
        self._payloads: dict[int, sparseloco.Payload] = {}

    def call(self, target: object, name: str, args: tuple[object, ...], run: Callable[[], Result]) -> Result:
        if self.rank or self._calling:
            return run()
        if self.failed:
            raise RankFailed("a rank has failed")
        with defer_signals():
            self._calling = self.failed = True
            try:
                self._announce(name, [target, *args])
                result = run()
            except sparseloco.NonFiniteError:  # every rank raises it
                self.failed = False
                raise
            finally:
                self._calling = False
            self.failed = False
        return result

    def serve(self) -> None:
        """The life of every rank but the first."""
        while (message := json.loads(self._receive()))["call"]:
            for number in message["dropped"]:
                del self._payloads[number]
            target, *args = map(self._unpack, message["args"])
            try:
                getattr(target, message["call"])(*args)
            except sparseloco.NonFiniteError:
                continue
            finally:
                del target, args  # or they would outlive their run

    def dismiss(self) -> None:
        if not self.failed:
            self._announce("", [])

    def _announce(self, name: str, args: list[object]) -> None:
        blobs: list[bytes] = []
        dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
        message = {"call": name, "args": [self._pack(arg, blobs) for arg in args], "dropped": dropped}
        try:
            for data in json.dumps(message).encode(), *blobs:
                broadcast_bytes(data, 0, self.group)
        except RuntimeError as error:
            raise RankFailed("a rank has failed") from error

    def _receive(self) -> bytes:
        try:
            return broadcast_bytes(None, 0, self.group)
        except RuntimeError as error:
            raise Outage(
                f"rank {self.rank} has lost its connection to rank 0; read that rank's log, "
                "and start the whole node again"
            ) from error

    def _pack(self, value: object, blobs: list[bytes]) -> object:
        if name := next(self._names(value), None):
            return {"shared": name}
        match value:
            case list() | tuple():
                return [self._pack(each, blobs) for each in value]
            case Tensor():
                blobs.append(value.to(torch.int64).contiguous().numpy().tobytes())
                return {"tokens": value.shape}
            case sparseloco.Payload():
                if new := value not in self._numbers:  # each crosses once, however often it is used
                    self._numbers[value] = next(self._next_number)
                    weakref.finalize(value, self._dropped.append, self._numbers[value])
                    blobs.append(value.frame.data)
                return {"payload": self._numbers[value], "new": new}
            case Manifest():  # an amended one may start before block 0, and only rank 0 keeps time
                timing = value.timing.model_copy(update={"start_block": 0})
                return {"manifest": value.model_copy(update={"timing": timing}).model_dump_json()}
            case Path():
                return {"path": str(value)}
        return value

    def _unpack(self, value: Any) -> Any:
        match value:
            case list():
                return [self._unpack(each) for each in value]
            case {"shared": name}:
                return self.shared[name]
            case {"tokens": shape}:
                return torch.frombuffer(bytearray(self._receive()), dtype=torch.int64).view(shape)
            case {"payload": number, "new": new}:
                if new and self.layout:
                    self._payloads[number] = sparseloco.Payload(self._receive(), self.layout)
                return self._payloads[number]
            case {"manifest": text}:
                return Manifest.model_validate_json(text)
            case {"path": text}:
                return Path(text)
        return value

    def _names(self, value: object) -> Iterator[str]:
        return (name for name, thing in self.shared.items() if thing is value)
