"""The fp32 parameters that all nodes agree on, and all that a node does with them as a whole."""

from collections.abc import Mapping, Sequence
from typing import Literal

from torch import Tensor

import sparseloco
from neurons.checkpoint import checkpoint_files
from neurons.protocol.paths import RunPaths
from neurons.storage import Store
from neurons.storage.fetch import NotFound
from neurons.training.model import Params, overwrite

Mean = Literal["all", "senders"]


class MasterParams:
    def __init__(self, params: Mapping[str, Tensor]) -> None:
        self.params = params if isinstance(params, dict) else dict(params)
        self.layout = sparseloco.Layout.of(params)
        self._spare: Params = {}

    @staticmethod
    def of(params: "Mapping[str, Tensor] | MasterParams") -> "MasterParams":
        return params if isinstance(params, MasterParams) else MasterParams(params)

    def hash(self) -> str:
        return sparseloco.model_hash(self.params)

    def apply(self, payloads: Sequence[sparseloco.Payload], lr: float, clip: bool, mean: Mean) -> None:
        sparseloco.apply(self.params, payloads, lr, clip=clip, mean=mean)

    def values(self, names: Sequence[str], indices: Sequence[int]) -> list[float]:
        """At these places of the flattened tensors."""
        return [self.params[name].view(-1)[index].item() for name, index in zip(names, indices, strict=True)]

    def save(self, store: Store, paths: RunPaths) -> None:
        checkpoint_files.save(store, paths, self.params)

    def load(self, store: Store, address: str, paths: RunPaths, model: str, precious: bool) -> None:
        """A part at a time. Raises NotFound, and then only `precious` parameters are as they were."""
        parts = checkpoint_files.parts(store, address, paths, model, self.layout.shapes)
        if precious:
            self.set_aside()
        loaded = False
        try:
            for part in parts:
                while part:
                    self.put(*part.popitem())
            if not (loaded := self.hash() == model):
                raise NotFound(f"checkpoint {model[:8]} holds another model than its name says")
        finally:
            self.settle(precious and not loaded)

    def put(self, name: str, whole: Tensor) -> None:
        self.params[name].copy_(whole)

    def set_aside(self) -> None:
        self._spare = {name: param.to("cpu", copy=True) for name, param in self.params.items()}

    def settle(self, take_back: bool) -> None:
        if take_back:
            overwrite(self.params, self._spare)
        self._spare = {}
