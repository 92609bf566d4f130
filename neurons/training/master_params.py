"""The fp32 parameters that all nodes agree on, and all that a node does with them as a whole."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

import sparseloco
from neurons.training.model import Params, overwrite

Mean = Literal["all", "senders"]


class MasterParams:
    def __init__(self, params: Params) -> None:
        self.params = params
        self.layout = sparseloco.Layout.of(params)
        self.spare_bytes: int | None = None  # how much may be gathered in one place; None is any amount
        self._backup: Params = {}

    def hash(self) -> str:
        return sparseloco.model_hash(self.params)

    def apply(self, payloads: Sequence[sparseloco.Payload], lr: float, clip: bool, mean: Mean) -> None:
        """SparseLoCo's outer step."""
        sparseloco.apply(self.params, payloads, lr, clip=clip, mean=mean)

    def values(self, names: Sequence[str], indices: Sequence[int]) -> list[float]:
        """The values at these places of the flattened tensors."""
        return [self.params[name].view(-1)[index].item() for name, index in zip(names, indices, strict=True)]

    def get(self, name: str) -> Tensor:
        """One whole tensor, on the host."""
        return self.params[name].cpu().contiguous()

    def put(self, name: str, whole: Tensor) -> None:
        self.params[name].copy_(whole)

    def back_up(self) -> None:
        self._backup = {name: param.to("cpu", copy=True) for name, param in self.params.items()}

    def drop_backup(self, restore: bool) -> None:
        if restore:
            overwrite(self.params, self._backup)
        self._backup = {}
