"""Other rules to try on a run's records, from --policy and --set."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product

from gauntlet.audit import AuditRules
from gauntlet.policies import LATEST, VERSIONS, Policy
from gauntlet.policies.legacy.hardened_v3 import ADDED_IN_V3, HardenedV3
from gauntlet.schema import Frozen, Share
from neurons.common.config_files import assignments, unknown
from neurons.common.errors import UserError
from neurons.owner.config import parse
from neurons.protocol.manifest import Manifest

MAX_RULES = 64
OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")
CHOICE = ("name", "version")
# These are sized for the run and its validators, so another policy takes them over.
OF_THE_RUN = ("scored", "sample", "newcomer_windows")
# These parameters act while a run goes on, so its records cannot show the effect of another value.
LIVE = {
    "scored": "how many miners a validator scores",
    "newcomer_windows": "whom a validator scores",
    "max_lag": "which updates pass the fast checks",
    "norm_range": "which updates pass the fast checks",
    "max_tensor": "which updates pass the fast checks",
    "max_drift": "which updates pass the fast checks",
    "screen": "which updates are gathered",
    "gather_share": "which updates are gathered",
}
# So do these, but another rule that lacks them makes no audits to show.
LIVE_IN_AUDITS = {
    "audit_windows": "how long a miner has to serve an audit",
    "tolerance": "which audits pass",
    "tile_tolerance": "which audits pass",
}


class _Burn(Frozen):
    burn: Share


@dataclass(frozen=True)
class Pay:
    """A rule as it holds under one revision of the manifest."""

    policy: Policy
    burn: float


@dataclass(frozen=True)
class Rule:
    policy: str | None = None  # NAME or NAME@VERSION; by default the run's own
    changes: Mapping[str, object] = field(default_factory=dict)

    @property
    def label(self) -> str:
        changes = (f"{key}={_written(value)}" for key, value in self.changes.items())
        return " ".join([*filter(None, [self.policy]), *changes])

    def under(self, manifest: Manifest) -> Pay:
        """A change that this revision's policy has no parameter for is left out."""
        base = self._base(manifest.policy)
        own = {k: v for k, v in self.changes.items() if k in type(base).model_fields and k not in CHOICE}
        policy = parse(type(base), _parameters(base) | own, "--set")
        return Pay(policy, parse(_Burn, {"burn": self.changes.get("burn", manifest.burn)}, "--set").burn)

    def check(self, revisions: Sequence[Manifest]) -> list[str]:
        """Raises UserError if it cannot be tried on this run. Returns notes on how to read its result."""
        pairs = [(manifest.policy, self.under(manifest).policy) for manifest in revisions]
        known = sorted({"burn", *(key for _, policy in pairs for key in type(policy).model_fields)})
        notes = []
        for key in self.changes:
            if key not in known:
                raise unknown("--set", key, known)
            having = [(own, other) for own, other in pairs if key in _parameters(other)]
            for own, other in having:
                if decides := _live_effect(key, own, other):
                    raise UserError(
                        f"--set {key} decides {decides} while a run goes on. The records hold only what "
                        "happened, so neither a replay nor --recompute can show another value; "
                        "try it in `gauntlet arena`"
                    )
            if key != "burn" and (lacking := {title(p) for _, p in pairs if key not in _parameters(p)}):
                notes.append(f"The windows under {' and '.join(sorted(lacking))} have no {key} to change.")
        if live := [key for key in LIVE if any(_differs(key, own, other) for own, other in pairs)]:
            notes.append(f"These act only in a live run, so their effect is not shown: {', '.join(live)}.")
        return notes

    def _base(self, own: Policy) -> Policy:
        name, _, version = (self.policy or f"{own.name}@{own.version}").partition("@")
        if (renamed := str(self.changes.get("name", name))) != name:
            name, version = renamed, ""
        chosen = _released(name, str(self.changes.get("version", version)))
        if type(chosen) is type(own):  # Versions that share a class pay alike, and share their parameters.
            return own.model_copy(update={"version": chosen.version})
        return chosen.model_copy(update={key: getattr(own, key) for key in OF_THE_RUN})


def rules(policy: str | None, settings: Sequence[str]) -> list[Rule]:
    """A rule for each combination of the listed values, and none if nothing is asked."""
    if policy is not None:
        policy = policy.strip().lower()
        name, _, version = policy.partition("@")
        _released(name, version)
    elif not settings:
        return []
    lists: dict[str, list[object]] = {}
    for text in settings:
        key, values = _listed(text)
        if key in lists:
            raise UserError(f"--set names {key:.80} twice; to try several values, write {key:.80}=A,B")
        lists[key] = values
    if (count := math.prod(map(len, lists.values()))) > MAX_RULES:
        raise UserError(f"--set gives {count:,} combinations; try at most {MAX_RULES} at a time")
    return [Rule(policy, dict(zip(lists, values, strict=True))) for values in product(*lists.values())]


def title(policy: Policy) -> str:
    return f"{policy.name} v{policy.version}"


def _listed(text: str) -> tuple[str, list[object]]:
    (key,) = assignments([text])
    items = OUTSIDE_BRACKETS.split(text.partition("=")[2])
    if not all(map(str.strip, items)):
        raise UserError(f"--set is {text!r:.80}, which has an empty value; write a list as {key:.80}=1,2,3")
    return key.removeprefix("policy."), [_value(item) for item in items]


def _value(text: str) -> object:
    """It also takes a number that JSON would refuse, such as .5."""
    if isinstance(value := assignments([f"value={text}"])["value"], str):
        with suppress(ValueError):
            return float(value)
    return value


def _released(name: str, version: str) -> Policy:
    if (policy := VERSIONS.get(f"{name} v{version}") if version else LATEST.get(name)) is None:
        known = [*LATEST, *(f"{each.name}@{each.version}" for each in VERSIONS.values())]
        asked = f"{name}@{version}" if version else name
        raise UserError(f"there is no policy {asked!r:.60}; choose from {', '.join(known)}")
    return policy


def _parameters(policy: Policy) -> dict[str, object]:
    """Those that this version of the policy has."""
    lacking = ADDED_IN_V3 if isinstance(policy, HardenedV3) and policy.version == 2 else ()
    return policy.model_dump(mode="json", exclude=set(lacking))


def _live_effect(key: str, own: Policy, other: Policy) -> str | None:
    """What the other value would have changed in the run itself."""
    if not _differs(key, own, other):
        return None
    if not (isinstance(own, AuditRules) and isinstance(other, AuditRules)):
        return LIVE.get(key)
    if key == "audit_rate" and other.audit_rate > own.audit_rate:  # A lower rate draws some of the same.
        return f"which further windows are audited, if it is over the run's {own.audit_rate:g},"
    return (LIVE | LIVE_IN_AUDITS).get(key)


def _differs(key: str, own: Policy, other: Policy) -> bool:
    return _parameters(own).get(key) != _parameters(other).get(key)


def _written(value: object) -> str:
    if isinstance(value, str):
        return value
    return "none" if value is None else json.dumps(value, separators=(",", ":"))
