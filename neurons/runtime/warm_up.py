"""What a node does with its model before its first window: it compiles its kernels, and times itself."""

from neurons.common.errors import Caution, UserError
from neurons.common.events import log_event
from neurons.miner import Miner
from neurons.node.base import Node
from neurons.runtime import machine
from neurons.training import throughput
from neurons.validator import Validator


def warm_up(node: Node) -> None:
    """The model and the optimizer stay as they are. A slow node goes on, as the estimate may be wrong."""
    assert isinstance(node, Miner | Validator)
    if isinstance(node, Miner) and node.outbox.is_due(node.run):
        return  # The process that made that update has just done all this, and left the kernels cached.
    _compile(node)
    try:
        found = _check_speed(node)
    except (UserError, Caution) as error:
        log_event("too_slow", f"This node is too slow for the run: {error}", "WARNING")
    else:
        log_event("speed", f"This node keeps up with the run: {found}")


def _compile(node: Miner | Validator) -> None:
    factory = node.resources.factory
    worker = node.trainer if isinstance(node, Miner) else node.evaluator
    manifest = node.manifest
    factory.compile_kernels(node.peer_client.layout, manifest.outer.k, worker.device_config)
    if not worker.device_config.compiled:
        return
    if isinstance(node, Miner):
        most = manifest.inner.batch * manifest.data.max_slices
    else:
        most = max(manifest.policy.sample, manifest.data.held_out.sequences)
    full = min(worker.micro_batch, most)
    # Torch compiles three times: for the first batch size, then for any size, and separately for one row.
    for rows in sorted({full, min(2, full), 1}, reverse=True):
        batch = throughput.made_up_tokens(rows * factory.group.size, manifest.data.sequence_length)
        if isinstance(node, Miner):
            node.trainer.backward(batch)
            node.trainer.drop_gradient()
        else:
            node.evaluator.backward(batch)
            node.evaluator.token_losses(batch)


def _check_speed(node: Miner | Validator) -> str:
    if isinstance(node, Miner):
        sequence_s = throughput.of_trainer(node.trainer)
        return machine.miner_speed(node.manifest, node.chain.block_time_s, sequence_s, node.slices)
    sequence_s = throughput.of_evaluator(node.evaluator, node.manifest)
    return machine.validator_speed(node.manifest, node.chain.block_time_s, sequence_s)
