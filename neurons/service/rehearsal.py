"""What a node does with its model before its first window: it compiles its kernels, and times itself."""

from neurons.errors import Caution
from neurons.events import note
from neurons.miner import Miner
from neurons.node import Node
from neurons.service import pace, speed
from neurons.training.workshop import Workshop
from neurons.validator import Validator


def rehearse(node: Node, workshop: Workshop) -> None:
    """It changes neither the model nor the optimizer. A slow node goes on, as the estimate may be wrong."""
    assert isinstance(node, Miner | Validator)
    if isinstance(node, Miner) and _has_update_to_deliver(node):
        return  # the process that made it has just done all this, and left the kernels cached
    _compile(node, workshop)
    try:
        found = _keeping_up(node, workshop.ranks)
    except (speed.TooSlow, Caution) as error:
        note("too_slow", f"This node is too slow for the run: {error}", "WARNING")
    else:
        note("speed", f"This node keeps up with the run: {found}")


def _has_update_to_deliver(miner: Miner) -> bool:
    if miner.unsent is None:
        return False
    return miner.chain.finalized() < miner.run.terms.window(miner.unsent.header.doc.window).reveal


def _compile(node: Miner | Validator, workshop: Workshop) -> None:
    worker = node.trainer if isinstance(node, Miner) else node.judge
    manifest = node.manifest
    workshop.compile_kernels(node.exchange.layout, manifest.outer.k, worker.compute)
    if not worker.compute.compiled:
        return
    if isinstance(node, Miner):
        most = manifest.inner.batch * manifest.data.max_slices
    else:
        most = max(manifest.policy.sample, manifest.data.held_out.sequences)
    full = min(worker.micro_batch, most)
    # Torch compiles for the first size that it sees, at the second for any size, and for one row apart.
    for rows in sorted({full, min(2, full), 1}, reverse=True):
        batch = pace.made_up_tokens(rows * workshop.ranks, manifest.data.sequence_length)
        if isinstance(node, Miner):
            node.trainer.backward(batch)
            node.trainer.drop_gradient()
        else:
            node.judge.dots(batch)
            node.judge.token_losses(batch)


def _keeping_up(node: Miner | Validator, ranks: int) -> str:
    manifest, block_time_s = node.manifest, node.chain.block_time_s
    if isinstance(node, Miner):
        return speed.of_miner(manifest, block_time_s, pace.of_trainer(node.trainer, ranks), node.slices)
    return speed.of_validator(manifest, block_time_s, pace.of_judge(node.judge, manifest, ranks))
