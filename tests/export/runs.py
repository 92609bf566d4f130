"""A finished run to export and evaluate, and what a user would do with its model by hand."""

import shutil

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from gauntlet.policies.hardened import Hardened
from neurons.protocol.manifest import OuterSpec
from neurons.sandbox.subnet import OWNER
from tests.nodes.harness import Net

STEPS = 7  # with checkpoints of 0, 3, 6 and 7
IDLE = 1  # the window in which nobody uploads, so that steps and windows differ
QUICK = {"policy": Hardened(sample=4)}


def played(folder):
    """`net.moments[w]` has the buckets as they were just after window w, with its record."""
    net = Net(folder / "buckets", miners="", outer=OuterSpec(steps=STEPS, k=256, gathered=2), **QUICK)
    idle = net.run.paths.upload(IDLE)
    for name in "ab":
        net.register(name)
        net.boot(name, store={"write": lambda real, key, data: key == idle or real(key, data)})
    net.moments = [
        shutil.copytree(net.finish(window).buckets, folder / f"after-{window}" / "buckets")
        for window in range(STEPS + 1)
    ]
    return net


def record_from(net, step):
    """The last that starts from the model after this many steps."""
    return [r for r in map(net.record, range(STEPS + 1)) if r.proposed.applied == step][-1]


def checkpoint(run, step):
    return run.folder / "checkpoints" / record_from(run.net, step).proposed.model


def flip(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def held_out(net):
    """The shard's last bytes are its rows."""
    data = net.run.manifest.data
    shard = net.path(OWNER, net.run.paths.shard(data.held_out.digest)).read_bytes()
    rows = np.frombuffer(shard[-2 * data.held_out.sequences * data.sequence_length :], "<u2")
    return torch.from_numpy(rows.astype(np.int64)).view(-1, data.sequence_length)


@torch.no_grad()
def plain_loss(folder, tokens):
    logits = AutoModelForCausalLM.from_pretrained(folder)(tokens).logits
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()).item()
