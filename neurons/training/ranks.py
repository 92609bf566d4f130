"""Where torchrun has put this process."""

from collections.abc import Mapping
from dataclasses import dataclass

from neurons.common.errors import UserError

VARIABLES = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1  # on this machine

    @classmethod
    def read(cls, environment: Mapping[str, str]) -> "Ranks":
        if environment.get("WORLD_SIZE", "1") == "1":
            return cls()
        for name in VARIABLES:
            if not environment.get(name, "").isdecimal():
                raise UserError(f"WORLD_SIZE is set but {name} is not; unset it, or start with torchrun")
        return cls(*(int(environment[name]) for name in VARIABLES))


ONE = Ranks()
