"""Compute, counted from the passes that a strategy runs through any model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook


@contextmanager
def metering(charge: Callable[[int], None]) -> Iterator[None]:
    """Multiply-adds in linear layers, which are nearly all of a transformer's.

    A backward pass is charged when it happens, and only for the gradients that are asked for.
    """

    def count(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if not isinstance(module, nn.Linear):
            return
        work = inputs[0].numel() * module.out_features
        charge(work)
        if output.requires_grad:
            products = inputs[0].requires_grad + module.weight.requires_grad
            output.register_hook(lambda _: charge(products * work))

    with register_module_forward_hook(count):
        yield
