"""Products of bf16 matrices at the speed of fp32, for a CPU that has no instructions for them."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


class FastBf16(TorchDispatchMode):
    """It sums in fp32 and rounds the result, as a GPU does."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in PRODUCTS and args[0].dtype is torch.bfloat16:
            with torch.autocast("cpu", enabled=False):
                return func(*(matrix.float() for matrix in args), **kwargs or {}).bfloat16()
        return func(*args, **kwargs or {})
