"""Policies: named, versioned sets of pay rules with typed parameters.

A released version never changes, so that old records always replay. A change is a new class with the
next version, added to `Policy` and made the latest here.
"""

from typing import Annotated

from pydantic import Discriminator, Tag

from gauntlet.policies.hardened import HardenedV1
from gauntlet.policies.hardened_v2 import HardenedV2
from gauntlet.policies.hardened_v3 import HardenedV3
from gauntlet.policies.paper import PaperV1


def _tag(policy: object) -> str:
    fields = policy if isinstance(policy, dict) else getattr(policy, "__dict__", {})
    return f"{fields.get('name')} v{fields.get('version', 1)}"


Policy = Annotated[
    Annotated[HardenedV1, Tag("hardened v1")]
    | Annotated[HardenedV2, Tag("hardened v2")]
    | Annotated[HardenedV3, Tag("hardened v3")]
    | Annotated[PaperV1, Tag("paper v1")],
    Discriminator(_tag),
]

VERSIONS: dict[str, Policy] = {
    _tag(policy): policy for policy in (HardenedV1(), HardenedV2(), HardenedV3(), PaperV1())
}
LATEST: dict[str, Policy] = {"hardened": HardenedV3(), "paper": PaperV1()}
DEFAULT = "hardened"
