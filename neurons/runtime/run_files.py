"""The check that the owner's bucket still holds all that a node needs to join the run."""

from contextlib import suppress

from neurons.common.errors import Outage, UserError
from neurons.protocol.discovery import RESTORE
from neurons.runtime.context import NodeContext
from neurons.storage import Store


def check(context: NodeContext, role: str) -> str:
    """The pointer, the manifest and the amendments were read when the run was opened."""
    from neurons.owner import inventory  # it loads torch, so this check comes after those that do not

    run, bucket = context.run, _owners_bucket(context)
    losses = inventory.by_listing(run, bucket) if bucket else inventory.by_reading(run, context.finder.store)
    if lost := losses.names():
        raise Outage(f"the owner's bucket has lost, in whole or in part, {', '.join(lost)}; {RESTORE}")
    shards = "every data shard" if bucket else f"data shards (up to {inventory.SAMPLE} are tried)"
    return f"the owner's bucket has the tokenizer, the first checkpoint and {shards}"


def _owners_bucket(context: NodeContext) -> Store | None:
    """Only the owner can list it. Other checks tell of a wallet or a bucket that cannot be opened."""
    with suppress(UserError):
        if context.bucket.address == context.run.address:
            return context.bucket
    return None
