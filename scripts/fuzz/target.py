"""What the fuzzer needs to know about one parser."""

from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any, Protocol

ROOT = Path(__file__).parents[2]
GOLDEN = ROOT / "tests" / "golden"

Use = Callable[[], str | None]  # does what a node would with an accepted input, and may name the outcome


class Target(Protocol):
    refusal: type[Exception]  # all that `parse` may raise

    def mutate(self, rng: Random) -> Any:
        """An input whose checksums, digests and signatures mostly hold."""

    def parse(self, case: Any, /) -> Use: ...

    def allowance(self, case: Any, /) -> int:
        """The bytes that parsing and using it may allocate."""


def require(holds: bool, rule: str) -> None:
    """Unlike `assert`, it also runs under -O."""
    if not holds:
        raise AssertionError(rule)
