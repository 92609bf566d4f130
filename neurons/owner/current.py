"""The run that the subnet is on, found even without its pointer, and whether it has finished."""

from contextlib import suppress
from dataclasses import dataclass, field

from neurons.common.errors import FormatError, Outage, UserError
from neurons.owner.backups import Backups
from neurons.protocol.commitments import Kind
from neurons.protocol.documents import read_signed
from neurons.protocol.paths import RunPaths
from neurons.protocol.pointers import Pointer
from neurons.protocol.run import Run
from neurons.runtime.status import look

LIVE_VOTE_BLOCKS = 300  # a vote younger than this is a running validator's


@dataclass(frozen=True)
class Current:
    id: str  # its first 16 digits
    run: Run | None  # None if no copy of its manifest can be read
    doubt: str | None = None  # why the owner's pointer does not confirm it
    others: list[Run] = field(default_factory=list)  # that it might be instead, given that doubt


def find_current(backups: Backups) -> Current | None:
    """None if nothing shows that the subnet has a run."""
    finder, post = backups.finder, backups.posts.get(backups.owner)
    own_address = backups.bucket.address if backups.bucket else ""
    address = post.address if post else own_address
    served, doubt = _pointer(backups, address)
    # Without a commitment, a kept pointer is left from another chain with the same genesis.
    kept = _kept_pointer(backups) if post else None
    if served and kept and kept.run != served.run and served.block < kept.block <= backups.block:
        doubt = "the pointer in the owner's bucket is older than the one in --state-dir"
    elif served:
        return Current(served.run[:16], _open(backups, served.run[:16], address))

    own = _pointer(backups, own_address)[0] if own_address != address else None
    seen = [(pointer.block, pointer.run[:16], True) for pointer in (served, kept, own) if pointer]
    slots, neurons = finder.chain.commitments(backups.block), finder.chain.metagraph(backups.block).neurons
    if post:
        seen.append((slots[backups.owner].block, post.run, True))
    for hotkey, other in backups.validators.items():
        # Anyone can name any run, so that counts only if the owner signed the run. But if the owner has no
        # commitment, its hotkey may be new, and a run that the last one signed may still be training.
        is_live = other.kind is Kind.VOTE and backups.block - slots[hotkey].block < LIVE_VOTE_BLOCKS
        seen.append((slots[hotkey].block, other.run, not post and is_live and neurons[hotkey].permit))

    newest_first = dict.fromkeys(run_id for _, run_id, _ in sorted(seen, reverse=True))
    runs = {i: _open(backups, i, address) for i in newest_first if not backups.kept(RunPaths(i).replaced, 1)}
    trusted = {run_id for _, run_id, is_trusted in seen if is_trusted}
    for run_id, run in runs.items():
        if run or run_id in trusted:
            return Current(run_id, run, doubt, [r for r in runs.values() if r and r is not run])
    return Current(post.run, None, doubt) if post else None


def why_not_end(current: Current, backups: Backups) -> str | None:
    """Why the run must not be ended unasked, or None if it has finished."""
    run, doubt = current.run, current.doubt
    if run is None:
        named = f"run {current.id}"
        doubt = doubt or "its manifest is missing or damaged"
    else:
        named = f"run {run.manifest.name} ({current.id})"
        if run.amendments is None:
            doubt = doubt or "its amendments are missing or damaged"
        try:
            status = look(run, backups.finder.chain, backups.finder.store)
        except (Outage, UserError, FormatError) as error:
            doubt = doubt or f"its state cannot be read ({error})"
        else:
            named += f", which its validators' buckets show at step {status['step']:,} of {status['steps']:,}"
            if any(window > status["window"] for window in run.manifests.rollbacks):
                return f"this would end {named}, and which is due to go back to a checkpoint"
            if doubt is None:
                return None if status["phase"] == "finished" else f"this would end {named}"
    return f"this would end {named}, and it may not have finished: {doubt}"


def _pointer(backups: Backups, address: str) -> tuple[Pointer | None, str | None]:
    """The pointer in this bucket, or else why there is none."""
    if not address:
        return None, "the owner names no bucket on chain"
    try:
        pointer = backups.finder.pointer(address, backups.block)
    except Outage as error:
        return None, f"the owner's pointer to it cannot be read ({error.__cause__ or error})"
    except UserError:
        return None, "a later release wrote the owner's pointer to it"
    return pointer, None if pointer else "the owner's pointer to it is missing"


def _kept_pointer(backups: Backups) -> Pointer | None:
    with suppress(FormatError):
        pointer = read_signed(Pointer, backups.kept(backups.finder.pointer_key, Pointer.MAX_BYTES) or b"").doc
        return pointer if pointer.owner == backups.owner else None
    return None


def _open(backups: Backups, run_id: str, address: str) -> Run | None:
    if (manifest := backups.manifest(run_id)) is None:
        return None
    return Run(manifest, address, backups.amendments(Run(manifest, address)))
