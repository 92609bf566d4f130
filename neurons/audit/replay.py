"""Replay: find validators' records in a folder, and fold them again."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from neurons.audit.accounts import Accounts
from neurons.audit.ledger import Ledger, Mismatch
from neurons.errors import UserError
from neurons.protocol import keys
from neurons.protocol.amendments import Amendments, Terms
from neurons.protocol.documents import FormatError, Signable, Signed, read_signed
from neurons.protocol.manifest import Manifest
from neurons.protocol.records import Record, Tip

D = TypeVar("D", bound=Signable)


@dataclass
class Replay:
    """One validator's records of one run. After a mismatch, the accounts cover the windows before it."""

    folder: Path
    accounts: Accounts = field(default_factory=Accounts)
    ledger: Ledger | None = None
    mismatch: Mismatch | None = None
    outdated: list[int] = field(default_factory=list)  # windows in which it ignored an amendment


def find(root: Path) -> list[Path]:
    """The folders under `root` that hold a validator's records of a run."""
    advice = "give a demo's --out, or a validator's folder"
    try:
        if not root.is_dir():
            raise UserError(f"{root} {'is not a folder' if root.exists() else 'does not exist'}; {advice}")
        if root.resolve().name == keys.RECORDS and _record_files(root)[0]:
            root = root.resolve().parent
        folders = {path.parent for path in root.rglob(keys.TIP)}
        folders |= {path.parent for path in root.rglob(keys.RECORDS) if _record_files(path)[0]}
    except OSError as error:
        raise UserError(f"cannot read {root}: {error.strerror}") from error
    if not folders:
        raise UserError(f"there are no records under {root}; {advice}")
    return sorted(folders)


def replay(folder: Path) -> Replay:
    result = Replay(folder)
    try:
        manifest, tip = _signed(Manifest, folder / keys.MANIFEST), _signed(Tip, folder / keys.TIP).doc
        if tip.run != manifest.digest:
            raise Mismatch(None, f"{keys.MANIFEST} is not the manifest of the run that {keys.TIP} names")
        result.ledger = ledger = Ledger(manifest, tip.validator, tip.first_window)
        ledger.terms = _terms(manifest, folder / keys.AMENDMENTS)
        files, strays = _record_files(folder / keys.RECORDS)
        for window, path in sorted(files.items()):
            if not path.is_file():
                raise Mismatch(window, "its record is missing: what has its name is not a file")
            record = ledger.enter(window, _read(path, Record.MAX_BYTES))
            result.accounts.add(record, ledger.payout)
            if record.proposed.revision < ledger.terms.revision(window):
                result.outdated.append(window)
        ledger.require_reaches(tip)
        if strays:
            raise Mismatch(None, f"{strays[0].name!a} is among the records, but is named for no window")
    except Mismatch as mismatch:
        result.mismatch = mismatch
    return result


def _terms(manifest: Signed[Manifest], path: Path) -> Terms:
    try:
        return Terms(manifest, _signed(Amendments, path) if path.exists() else None)
    except FormatError as error:
        raise Mismatch(None, f"{path.name} does not fit the manifest: {error}") from error


def _record_files(folder: Path) -> tuple[dict[int, Path], list[Path]]:
    files, strays = {}, []
    for path in sorted(folder.glob("[!.]*.json")):  # not the hidden twins that macOS and editors leave
        if re.fullmatch("[0-9]{8,10}", path.stem) and path.name == keys.record_name(int(path.stem)):
            files[int(path.stem)] = path
        else:
            strays.append(path)
    return files, strays


def _signed(kind: type[D], path: Path) -> Signed[D]:
    if not path.is_file():
        raise Mismatch(
            None, f"{path.name} is missing beside the records, and they cannot be checked without it"
        )
    try:
        return read_signed(kind, _read(path, kind.MAX_BYTES))
    except FormatError as error:
        raise Mismatch(None, f"{path.name} was changed or damaged: {error}") from error


def _read(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(min(limit + 1, path.stat().st_size))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
