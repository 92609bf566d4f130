"""Policies: named, versioned sets of pay rules with typed parameters.

A released version never changes, so that old records always replay. A change is a new class with the
next version, added to `Policy` and made the latest here.
"""

from typing import Annotated

from pydantic import Field

from gauntlet.policies.hardened import HardenedV1
from gauntlet.policies.paper import PaperV1

Policy = Annotated[HardenedV1 | PaperV1, Field(discriminator="name")]

LATEST: dict[str, Policy] = {"hardened": HardenedV1(), "paper": PaperV1()}
DEFAULT = "hardened"
