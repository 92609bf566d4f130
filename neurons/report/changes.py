"""What each amendment changed, in words."""

from itertools import pairwise

from neurons.protocol.amendments import ManifestHistory
from neurons.protocol.manifest import Manifest


def policy_name(manifest: Manifest) -> str:
    return f"{manifest.policy.name} v{manifest.policy.version}"


def amendments(terms: ManifestHistory) -> list[tuple[int, list[str]]]:
    """Each one's first window, and its changes."""
    steps = zip(terms.changes, pairwise(terms.revisions), strict=True)
    return [(change.window, _changes(*revisions) or ["no change"]) for change, revisions in steps]


def _changes(before: Manifest, after: Manifest) -> list[str]:
    old, new = _settings(before), _settings(after)
    # Another policy has other parameters, and listing them all would bury that.
    if old["policy"] == new["policy"]:
        old, new = old | dict(before.policy), new | dict(after.policy)
    return [f"{name} from {old[name]} to {new[name]}" for name in new if old[name] != new[name]]


def _settings(manifest: Manifest) -> dict[str, object]:
    return {
        "policy": policy_name(manifest),
        "burn": f"{100 * manifest.burn:g}%",
        "inner steps": manifest.inner.steps,
        "k": manifest.outer.k,
        **{name.replace("_", " "): blocks for name, blocks in manifest.timing.phases},
    }
