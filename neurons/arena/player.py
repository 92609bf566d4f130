"""What a strategy is built on: the real miner, with a few more places to step in."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

import sparseloco
from neurons.miner import Miner
from neurons.node.base import BlockWaits
from neurons.protocol.uploads import Upload
from neurons.protocol.windows import Window
from neurons.training.model import Params

STRATEGIES: dict[str, type["Player"]] = {}


@dataclass(frozen=True)
class Game:
    windows: int
    open_uploads: bool  # as in the published protocol, which has no seal to wait for

    @property
    def midway(self) -> int:
        """Pay and compute count from this window on."""
        return self.windows // 2


class Player(Miner):
    """`class Mine(Player, name="mine")` enters a strategy. Unchanged, it is honest."""

    claims: ClassVar[int] = 1  # slices
    hotkeys: ClassVar[int] = 1  # that play together, as `team`
    joins_after: ClassVar[float] = 0.0  # this share of the windows
    lifetime: ClassVar[int | None] = None  # windows until it registers again under a new hotkey

    game: Game
    team: list["Player"]  # they take their turns in this order

    def __init_subclass__(cls, name: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if name:
            STRATEGIES[name] = cls

    def train(self, window: Window) -> bytes | None:
        payload = super().train(window)
        if payload and type(self).tamper is not Player.tamper:
            return self.pack(self.tamper(self.unpack(payload), window))
        return payload

    def tamper(self, update: Params, window: Window) -> Params:
        """The dense update to send in place of the one that training gave."""
        return update

    def delta(self, batches: Iterable[Tensor]) -> Params:
        """θ − θ_local after one step on each batch."""
        start = self.global_model.params
        self.trainer.train(start, self.global_model.head.applied, batches)
        return {name: start[name] - param for name, param in self.trainer.params.items()}

    def pack(self, update: Mapping[str, Tensor]) -> bytes:
        """Without error feedback."""
        return sparseloco.Compressor(self.peer_client.layout.shapes, self.manifest.outer.k).compress(update)

    def unpack(self, payload: bytes) -> Params:
        return sparseloco.decompress(payload, self.peer_client.layout.shapes)

    def commit(self, window: Window, upload: Upload) -> BlockWaits:
        waits = super().commit(window, upload)
        if self.game.open_uploads:
            self.store.write(self.run.paths.upload(window.number), upload.encode())
        return waits

    # Both only spare or inform an operator, and would take a third of the arena's time.

    def prefetch(self, window: Window) -> None:
        pass

    def hear_verdict(self, window: Window) -> None:
        pass
