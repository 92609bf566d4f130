"""`gauntlet validator`"""

from typing import TYPE_CHECKING

from bittensor.wallets import is_bittensor_address

from gauntlet.policies import LATEST
from neurons.cli import node, options
from neurons.common.errors import UserError
from neurons.protocol.run import Run
from neurons.runtime.settings import Settings

if TYPE_CHECKING:
    from neurons.node.base import Node
    from neurons.node.resources import NodeResources


@options.with_settings(options.NODE | options.SERVICE | options.VALIDATOR)
def command(settings: Settings) -> None:
    """Check and score the miners, vote on each step, and set weights."""
    if settings.also_policy not in (None, *LATEST):
        raise UserError(f"--also-policy is {settings.also_policy!r}; choose {' or '.join(LATEST)}")
    if settings.standings_from and not is_bittensor_address(settings.standings_from):
        raise UserError(
            "--standings-from takes a validator's whole hotkey; `gauntlet status --json` lists them"
        )

    def build(run: Run, resources: "NodeResources") -> "Node":
        from neurons.validator import Validator

        return Validator(run, resources, LATEST.get(settings.also_policy or ""), settings.standings_from)

    node.serve(settings, "validator", build)
