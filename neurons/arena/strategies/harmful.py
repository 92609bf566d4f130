"""Updates that set the model back."""

import torch

from neurons.arena.player import Player
from neurons.protocol.windows import Window
from neurons.training.model import Params


class Reversed(Player, name="reversed"):
    """Sends its update with the sign reversed."""

    def tamper(self, update: Params, window: Window) -> Params:
        return {name: -value for name, value in update.items()}


class HugeTensor(Player, name="huge_tensor"):
    """Sends one small tensor a hundred times as large, which its norm hides."""

    def tamper(self, update: Params, window: Window) -> Params:
        return update | {"model.norm.weight": 100 * update["model.norm.weight"]}


class Turncoat(Reversed, name="turncoat"):
    """Is honest until the midway window, and then reverses its sign."""

    def tamper(self, update: Params, window: Window) -> Params:
        return update if window.number < self.game.midway else super().tamper(update, window)


class Scrambler(Player, name="scrambler"):
    """Is honest until the midway window, and then gives each value a random sign."""

    def tamper(self, update: Params, window: Window) -> Params:
        if window.number < self.game.midway:
            return update
        return {name: value * torch.randn_like(value).sign() for name, value in update.items()}
