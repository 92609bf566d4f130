"""Updates that set the model back."""

import torch

from neurons.arena.player import Player
from neurons.protocol.windows import Window
from neurons.training.model import Params

OUTPUT = "lm_head.weight"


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


class RowPusher(Player, name="row_pusher"):
    """Trains in full, and then pushes one token's row of the output matrix away.

    It books the change in its error feedback, so that only the payload differs from honest work.
    """

    def tamper(self, update: Params, window: Window) -> Params:
        pushed = update[OUTPUT].clone()
        row = len(pushed) // 2
        pushed[row] = pushed.abs().max() * self.global_model.params[OUTPUT][row].sign()
        sent = self.unpack(self.pack(update | {OUTPUT: pushed}))
        for name, error in self.trainer.compressor.error.items():
            error.add_((update[name] - sent[name]).view_as(error))
        return update | {OUTPUT: pushed}
