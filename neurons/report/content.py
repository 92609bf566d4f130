"""The one JSON document that a page is drawn from."""

import json
from collections.abc import Mapping
from dataclasses import asdict

from neurons.protocol.manifest import Manifest
from neurons.protocol.progress import Stall
from neurons.records.verifier import RecordVerifier
from neurons.report import changes
from neurons.report.careers import RECENT
from neurons.report.chronicle import Chronicle
from neurons.report.diagnosis import diagnose
from neurons.report.frames import Row
from neurons.report.packing import pack, short
from neurons.report.timeline import CODES

ROW_BUDGET = 5000  # for all miners' tables of windows together


def content(
    chronicle: Chronicle,
    verifier: RecordVerifier | None,
    names: Mapping[str, str] | None = None,
    alert: str | None = None,
    status: str | None = None,
    changed: bool = False,
    stall: Stall | None = None,
) -> str:
    """`alert` says that the records do not hold up, and `changed` that they did when they were read.

    `status` says why a live page may be behind.
    """
    document: dict[str, object] = {"alert": alert, "changed": changed, "status": status}
    document |= {"stall": stall and stall.as_json(), "codes": CODES, "run": None}
    if verifier and chronicle.windows:
        seats = _seats(chronicle)
        document |= {
            "run": _run(chronicle, verifier),
            "strips": [pack(strip, seats) for strip in chronicle.timeline.strips()],
            **_miners(chronicle, seats, verifier.manifest, names or {}),
        }
    return json.dumps(document, separators=(",", ":"), allow_nan=False)


def _seats(chronicle: Chronicle) -> list[int]:
    careers = chronicle.careers
    return sorted(
        (s for s, career in enumerate(careers) if career.committed), key=lambda s: careers[s].last.uid
    )


def _run(chronicle: Chronicle, verifier: RecordVerifier) -> dict[str, object]:
    manifest = verifier.manifest
    return {
        "id": verifier.run,
        "name": manifest.name,
        "validator": verifier.validator,
        "policy": changes.policy_name(manifest),
        "places": manifest.outer.gathered,
        "phases": dict(manifest.timing.phases),
        "amendments": changes.amendments(verifier.manifests),
        "final_from": manifest.data.final.from_step if manifest.data.final else None,
        "windows": chronicle.windows,
        "missed": chronicle.missed,
        "stepless": chronicle.stepless,
        "outdated": chronicle.outdated,
        "idle": sum(not career.committed for career in chronicle.careers),
        "burned": chronicle.share(chronicle.burned),
        "loss": [chronicle.first_loss, chronicle.last_loss],
    }


def _miners(
    chronicle: Chronicle, seats: list[int], manifest: Manifest, names: Mapping[str, str]
) -> dict[str, object]:
    present = sum(seat not in chronicle.closed for seat in seats)
    shown = min(max(ROW_BUDGET // max(present, 1), 1), RECENT)
    layouts: dict[tuple[str, ...], int] = {}
    miners = []
    for seat in seats:
        career = chronicle.careers[seat]
        miners.append(
            {
                **career.totals(chronicle.weight),
                "name": names.get(career.hotkey),
                "left": seat in chronicle.closed,
                "faults": career.faults,
                "why": asdict(chronicle.closed.get(seat) or diagnose(career, manifest)),
                "rows": [_row(row, layouts) for row in list(career.recent)[-shown:]],
            }
        )
    return {"miners": miners, "layouts": list(layouts)}


def _row(row: Row, layouts: dict[tuple[str, ...], int]) -> list[object]:
    """The names of its factors are given once, in `layouts`."""
    layout = layouts.setdefault(tuple(row.factors), len(layouts))
    figures = [short(value) for value in (row.slope, row.gain, row.lift, row.rating, row.pay)]
    factors = [short(value, 3) for value in row.factors.values()]
    return [row.window, CODES.index(row.code), row.reason, int(row.gathered), *figures, layout, *factors]
