"""What a strategy is built on: the real miner, with places to step in."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

import sparseloco
from neurons.miner import Miner, NothingToSend
from neurons.node.waits import BlockWaits
from neurons.protocol.lr_schedule import window_rates
from neurons.protocol.uploads import Upload
from neurons.protocol.windows import Window
from neurons.training.model import Params

STRATEGIES: dict[str, type["Player"]] = {}  # importing `neurons.arena.strategies` enters the built-in ones


@dataclass(frozen=True)
class Game:
    windows: int = 0
    open_uploads: bool = False  # as in the published protocol, in which miners upload without committing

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

    game = Game()
    team: list["Player"]  # they take their turns in this order

    def __init_subclass__(cls, name: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if name:
            STRATEGIES[name] = cls

    def run_window(self, window: Window) -> BlockWaits:
        """The miner's steps up to the reveal, with `train` in place of the first three.

        The outer step follows as the next window opens, so a strategy that replaces this need not take it.
        """
        if not self.finished and (payload := self.train(window)):
            upload = self.sign_update(window, payload)
            yield from self.commit(window, upload)
            yield from self.reveal(window, upload)

    def train(self, window: Window) -> bytes | None:
        """The window's payload, or None to send nothing."""
        try:
            steps = self.train_once(window)
            payload = self.compress(self.trainer.pseudo_gradient(self.global_model.params), steps)
        except NothingToSend:
            return None
        if type(self).tamper is Player.tamper:
            return payload
        return self.pack(self.tamper(self.unpack(payload), window))

    def tamper(self, update: Params, window: Window) -> Params:
        """The dense update to send in place of the one that training gave."""
        return update

    def delta(self, batches: Iterable[Tensor]) -> Params:
        """The pseudo-gradient θ − θ_local after one step on each batch."""
        theta = self.global_model.params
        self.trainer.inner_steps(theta, batches, window_rates(self.manifest, self.global_model.head.applied))
        return {name: theta[name] - param for name, param in self.trainer.params.items()}

    def pack(self, update: Mapping[str, Tensor]) -> bytes:
        """A payload, made without error feedback."""
        return sparseloco.Compressor(self.peer_client.layout.shapes, self.manifest.outer.k).compress(update)

    def unpack(self, payload: bytes) -> Params:
        return sparseloco.decompress(payload, self.peer_client.layout.shapes)

    def commit(self, window: Window, upload: Upload) -> BlockWaits:
        yield from super().commit(window, upload)
        if self.game.open_uploads:
            self.store.write(self.run.paths.upload(window.number), upload.encode())
