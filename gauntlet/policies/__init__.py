"""Policies: named, versioned pay rules with typed parameters.

To add one, subclass `base.Rules` in a file of its own, and list it in `Policy` and `VERSIONS`. If it
remembers more about a miner than its rating, list its state in `State`.
A released version never changes, so that old records always replay.
"""

from typing import Annotated

from pydantic import Discriminator, Field, Tag

from gauntlet.policies.hardened import Hardened
from gauntlet.policies.hardened_state import AuditState
from gauntlet.policies.legacy.hardened_state import LiftState
from gauntlet.policies.legacy.hardened_v1 import HardenedV1
from gauntlet.policies.legacy.hardened_v3 import HardenedV3
from gauntlet.policies.paper import PaperState, PaperV1


def _tag(policy: object) -> str:
    fields = policy if isinstance(policy, dict) else getattr(policy, "__dict__", {})
    return f"{fields.get('name')} v{fields.get('version', 1)}"


Policy = Annotated[
    Annotated[HardenedV1, Tag("hardened v1")]
    | Annotated[HardenedV3, Tag("hardened v2")]
    | Annotated[HardenedV3, Tag("hardened v3")]
    | Annotated[Hardened, Tag("hardened v4")]
    | Annotated[PaperV1, Tag("paper v1")],
    Discriminator(_tag),
]
State = Annotated[AuditState | LiftState | PaperState, Field(discriminator="policy")]

VERSIONS: dict[str, Policy] = {
    policy.title: policy
    for policy in (HardenedV1(), HardenedV3(version=2), HardenedV3(), Hardened(), PaperV1())
}
LATEST: dict[str, Policy] = {policy.name: policy for policy in VERSIONS.values()}  # each name's last above
NAMES = " or ".join(LATEST)
DEFAULT = "hardened"
