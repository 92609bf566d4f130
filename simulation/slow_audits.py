"""Audits that take virtual time, so that they can get in the way of a validator's deadlines."""

from collections.abc import Callable
from typing import ParamSpec

from neurons.common.threads import Result
from neurons.protocol.manifest import Manifest
from neurons.training.devices import DeviceConfig
from neurons.training.factory import ModelFactory
from neurons.training.master_params import MasterParams
from neurons.training.trainer import Trainer
from simulation.clock import Clock

Arguments = ParamSpec("Arguments")


class SlowAudits(ModelFactory):
    """A validator builds a trainer only for its audits. Each step of that one takes `step_blocks`."""

    def __init__(self, clock: Clock, step_blocks: float) -> None:
        super().__init__()
        self.clock = clock
        self.step_blocks = step_blocks

    def for_miner(
        self, manifest: Manifest, micro_batch: int, device_config: DeviceConfig
    ) -> tuple[Trainer, MasterParams]:
        trainer, master = super().for_miner(manifest, micro_batch, device_config)
        trainer.step = self._slowed(trainer.step)  # type: ignore[method-assign]
        trainer.step_without_data = self._slowed(trainer.step_without_data)  # type: ignore[method-assign]
        return trainer, master

    def _slowed(self, step: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        def slow(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            self.clock.sleep(self.step_blocks)
            return step(*args, **kwargs)

        return slow
