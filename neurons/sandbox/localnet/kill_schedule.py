"""Parses --kill, which says which process of a local network is killed in which window."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from neurons.common.errors import UserError
from neurons.sandbox.localnet.supervisor import MAX_RESTARTS

MINIO = "minio"


class Kill(NamedTuple):
    name: str
    window: int


def validator_names(validators: int) -> list[str]:
    return [f"validator-{uid}" for uid in range(validators)]


def miner_names(validators: int, miners: int) -> list[str]:
    return [f"miner-{uid}" for uid in range(validators, validators + miners)]


def parse(text: str, windows: int, validators: int, strategies: Sequence[str]) -> list[Kill]:
    """Parse 'miner@1,minio@2'. A bare `miner` is the first honest one, whose hash is compared."""
    miners = miner_names(validators, len(strategies))
    first_honest = strategies.index("honest") if "honest" in strategies else 0
    names = {"miner": miners[first_honest], "validator": validator_names(validators)[0]}
    names |= {name: name for name in (MINIO, *validator_names(validators), *miners)}
    kills = []
    for part in filter(str.strip, text.split(",")):
        name, _, window = (piece.strip() for piece in part.lower().partition("@"))
        if name not in names:
            raise UserError(f"--kill names {name!r:.40}; choose from {', '.join(names)}")
        if not re.fullmatch("[0-9]{1,6}", window) or int(window) >= windows:
            raise UserError(
                f"--kill has {part.strip()!r:.40}; write {name}@N, with N from 0 to {windows - 1}"
            )
        kills.append(Kill(names[name], int(window)))
    for name, count in Counter(kill.name for kill in kills).items():
        if count > MAX_RESTARTS:
            raise UserError(f"--kill has {name} {count} times, and it is restarted {MAX_RESTARTS} at most")
    return kills
