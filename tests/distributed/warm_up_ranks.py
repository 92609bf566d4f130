"""What two ranks run to show their memory after a forward pass, and what is compiled in a window."""

import ctypes
import gc
import json
import os
import sys
from functools import partial
from pathlib import Path

import torch
from loguru import logger
from numba.core.dispatcher import Dispatcher

from neurons.miner import Miner
from neurons.runtime.warm_up import warm_up
from neurons.training import model
from neurons.training.devices import DeviceConfig
from neurons.training.distributed.join import join
from neurons.training.distributed.rank_group import collective
from neurons.training.factory import ModelFactory
from neurons.training.memory_estimate import MemoryEstimate
from neurons.training.parallelize import build_parallel
from neurons.training.ranks import Ranks
from neurons.validator import Validator
from tests.nodes.harness import TINY, Net

LLAMA = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 352,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
STILL = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
MODELS = {
    "llama": LLAMA | {"num_hidden_layers": 2},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 512, **STILL},
    "mixtral": LLAMA | {"num_hidden_layers": 2, "num_local_experts": 2, "num_experts_per_tok": 2},
}
TOKENS = 128
GRAPHS = []


class Heap(ctypes.Structure):
    """glibc's `mallinfo2`, in which fields 4 and 7 are the bytes in use."""

    _fields_ = [("fields", ctypes.c_size_t * 10)]


def alive_bytes():
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Heap
    heap = mallinfo()
    return heap.fields[4] + heap.fields[7]


def after_a_forward_pass(group, bf16, checkpointed):
    """Measured as the model returns, when autocast has not yet dropped what it caches."""
    spec, device_config = model.describe(**LLAMA), DeviceConfig(bf16=bf16, checkpointed=checkpointed)
    network, alive = build_parallel(spec, device_config, group), []
    network.register_forward_hook(lambda *_: alive.append(alive_bytes()))
    batch = torch.zeros(2, TOKENS + 1, dtype=torch.int64)
    model.backward(network, batch, 1, device_config, group)  # the first pass also fills caches that stay
    network.zero_grad()
    gc.collect()
    before = alive_bytes()
    model.backward(network, batch, 1, device_config, group)
    estimate = MemoryEstimate.of(spec, 64, 2)
    return {
        "alive": alive[-1] - before,
        "estimate": estimate.forward_bytes(TOKENS, bf16, 2, checkpointed),
        "bf16 model": 2 * estimate.parameters,
    }


def gradient_in_bf16(group, architecture):
    """Against that of one process in fp32."""
    spec = model.describe(architecture, **MODELS[architecture])
    start, single = model.seeded(spec, 0), model.build(spec)
    device_config = DeviceConfig(bf16=True, checkpointed=True)
    network, shards = build_parallel(spec, device_config, group), group.shards(model.shapes(start))
    held = {name: list(shards.range(name)) for name in start}
    model.overwrite(model.parameters(single), start)
    for name, shard in model.parameters(network).items():
        shard.view(-1).copy_(start[name].view(-1)[held[name]])
    batch = torch.randint(512, (4, 17), generator=torch.Generator().manual_seed(0))
    gap = abs(model.backward(network, batch, 2, device_config, group) - model.backward(single, batch, 2))
    grads = model.gradients(network)
    ours = torch.cat([grads[name].flatten() for name in start])
    theirs = torch.cat([p.grad.view(-1)[held[name]] for name, p in single.named_parameters()])
    return {"loss": gap, "gradient": ((ours - theirs).norm() / theirs.norm()).item(), "type": str(ours.dtype)}


class Counter:
    def __init__(self, group):
        self.group = group
        group.share(self)

    @collective
    def compiled(self):
        """On each rank: the forms of Numba's kernels, and the graphs of torch.compile."""
        modules = [module for name, module in sys.modules.items() if name.startswith("sparseloco.")]
        kernels = {
            each for module in modules for each in vars(module).values() if isinstance(each, Dispatcher)
        }
        return self.group.all_gather([sum(len(kernel.signatures) for kernel in kernels), len(GRAPHS)])


def first_windows(folder, factory, counter, kind):
    inner = TINY.inner.model_copy(update={"steps": 2, "batch": 11})  # so that passes have 3, 2 and 1 rows
    validator = "v" if kind is Miner else "sharded"
    net = Net(folder, "a", validator=kind is Miner, voters={validator: 1}, inner=inner, held_out=7)
    resources = {"factory": factory, "micro_batch": 3, "device_config": DeviceConfig(compiled=True)}
    node = net.add("sharded", kind, 100 if kind is Validator else 0, resources=resources)
    log = []
    handler = logger.add(log.append, level="INFO", format="{message}")
    built = counter.compiled()
    warm_up(node)
    logger.remove(handler)
    ready = counter.compiled()
    net.finish(1)
    scored = len(net.record(1, validator).evidence.measurement.scores)
    return {"built": built, "ready": ready, "after": counter.compiled(), "log": log, "scored": scored}


def main(folder):
    torch.set_num_threads(1)
    logger.remove()
    # Traced, but run as it is: generating code would take a compiler and minutes.
    torch.compile = partial(torch.compile, backend=lambda graph, _: GRAPHS.append(1) or graph)
    with join(Ranks.read(os.environ), "cpu") as group:
        factory, counter = ModelFactory(group), Counter(group)
        seen = {
            "memory": {
                f"{b} {c}": after_a_forward_pass(group, b, c) for b in (False, True) for c in (False, True)
            },
            "bf16": {architecture: gradient_in_bf16(group, architecture) for architecture in MODELS},
        }
        if group.rank:
            group.serve()
        else:
            for kind in Miner, Validator:
                seen[kind.__name__] = first_windows(folder / kind.__name__, factory, counter, kind)
        (folder / f"{group.rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
