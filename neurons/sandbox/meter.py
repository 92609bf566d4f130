"""Counts a strategy's compute from the passes that it runs through any model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook


@contextmanager
def metering(charge: Callable[[int], None]) -> Iterator[None]:
    """Charge the multiply-adds of linear layers, which are nearly all of a transformer's.

    A backward pass is charged when it happens, and only for the gradients that are asked for.
    """

    def count(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if not isinstance(module, nn.Linear):
            return
        work = inputs[0].numel() * module.out_features
        charge(work)
        if output.requires_grad:
            gradients = sum(tensor.requires_grad for tensor in (inputs[0], module.weight))
            output.register_hook(lambda _: charge(gradients * work))

    with register_module_forward_hook(count):
        yield
