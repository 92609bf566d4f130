"""What each of two ranks runs. Rank 0 plays sharded and plain nodes side by side, and reports what it saw."""

import json
import math
import os
import sys
from pathlib import Path

import torch
from loguru import logger
from neurons.runtime.roles import Mining

import sparseloco
from gauntlet.policies import LATEST
from neurons.checkpoint import checkpoint_files
from neurons.node.resources import NodeResources
from neurons.protocol.manifest import AgreementSpec
from neurons.protocol.paths import RunPaths
from neurons.protocol.run import Run
from neurons.storage.folder import FolderStore
from neurons.training import saved_state
from neurons.training.devices import DeviceConfig
from neurons.training.distributed.calls import RankFailed, together
from neurons.training.distributed.weights import ShardedWeights
from neurons.training.distributed.workshop import joined
from neurons.training.factory import ONE_RANK
from neurons.training.model import describe, seeded
from neurons.validator import Validator
from sparseloco.sharded import all_gather_bytes
from tests.nodes.harness import TINY, Net, ToyNet, draft

# 4,301 rows of 64 make two segments, and the shards part inside the first, in the middle of a tile.
RUN = {
    "vocabulary": 4301,
    "sizes": {**TINY.sizes, "hidden_size": 64, "intermediate_size": 75, "num_hidden_layers": 2},
    "inner": TINY.inner.model_copy(update={"steps": 2, "batch": 5}),
    "policy": LATEST["hardened"].model_copy(update={"sample": 5, "trace_sample": 3, "memory_windows": 1}),
    "agreement": AgreementSpec(checkpoint_steps=2),
    "held_out": 3,
}
MICRO_BATCH = 2  # with batches of 5, the second rank has no row in its last pass
# Odd counts of rows, of matrices and of experts, so that shares differ. One expert leaves a rank none.
LLAMA = {**TINY.sizes, "intermediate_size": 75, "vocab_size": 51, "num_key_value_heads": 2}
MIXTRAL = LLAMA | {"intermediate_size": 64}
STILL = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
MUON_MODELS = {
    "llama": ("llama", LLAMA),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": 51, **STILL}),
    "three experts": ("mixtral", MIXTRAL | {"num_local_experts": 3, "num_experts_per_tok": 3}),
    "one expert": ("mixtral", MIXTRAL | {"num_local_experts": 1, "num_experts_per_tok": 1}),
}


class Meddler:
    def __init__(self, crew):
        self.crew, self.since = crew, 0

    @together
    def spoil(self):
        if self.crew.rank:
            next(iter(self.crew.shared["trainer"].optimizer.state.values()))["exp_avg"].fill_(math.nan)

    @together
    def held(self):
        """Each rank's values, in the parameters of its model."""
        count = sum(shard.numel() for shard in self.crew.shared["weights"].params.values())
        return [int(data) for data in all_gather_bytes(str(count).encode(), self.crew.group)]

    @together
    def peaks(self):
        """By how many bytes each rank's memory has peaked above what it was at the last call."""
        status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
        peak, now = (1024 * int(status[name].split()[0]) for name in ("VmHWM", "VmRSS"))
        Path("/proc/self/clear_refs").write_text("5")
        grown, self.since = peak - self.since, now
        return [int(data) for data in all_gather_bytes(str(grown).encode(), self.crew.group)]

    @together
    def expose(self):
        """The trainer's own parameters, so that rank 0 can gather them."""
        trainer = self.crew.shared["trainer"]
        self.crew.shared["trained"] = ShardedWeights(self.crew, trainer.network.shards, trainer.params)

    @together
    def fall_behind(self, folder, run, hotkey, window):
        """As if the kill had come before the second rank had written its state."""
        if self.crew.rank:
            saver = self.crew.shared["saver"]
            saved_state.save(saver.path(folder), run, hotkey, saver.trainer, window)

    @together
    def die(self):
        if self.crew.rank:
            os._exit(3)


def largest_gap(ours, theirs):
    if isinstance(ours, dict):
        return max((largest_gap(ours[key], theirs[key]) for key in ours), default=0.0)
    if isinstance(ours, list | tuple):
        return max((largest_gap(a, b) for a, b in zip(ours, theirs, strict=True)), default=0.0)
    return abs(ours - theirs) if isinstance(ours, float) else 0.0 if ours == theirs else math.inf


def plain(thing):
    if isinstance(thing, tuple):
        return [plain(each) for each in thing]
    return {key: plain(value) for key, value in thing} if hasattr(thing, "model_dump") else thing


def hashes(net):
    return sorted(
        {node.global_model.master.hash() for name, node in net.nodes.items() if name in net.running}
    )


def mine(net, name, factory, folder):
    store = net.store(name)
    chain, run = net.chain.connect(net.hotkey(name)), Run(net.run.signed, net.run.address)
    means = NodeResources(
        key=net.key(name),
        chain=chain,
        bucket=store,
        folder=folder,
        micro_batch=MICRO_BATCH,
        factory=factory,
    )
    role = Mining(run, means, 1)
    net.nodes[name] = role.node
    net.start(name, role.node.loop())
    return role


def as_a_miner(folder, factory, meddler, log):
    net, seen = Net(folder / "miner", "a", **RUN), {}
    net.register("sharded")
    role = mine(net, "sharded", factory, folder / "state")
    net.amend(terms={"k": 100}, link_mbps=1000)
    net.finish(2)
    seen["held"], seen["parameters"] = meddler.held(), int(net.nodes["a"].peer_client.layout.sizes.sum())

    before = {name: tensor.clone() for name, tensor in role.node.trainer.state().items()}

    # One gradient from the same start, by both kinds of trainer.
    single, _ = ONE_RANK.for_miner(net.run.manifest, MICRO_BATCH, DeviceConfig())
    batch, sharded = role.node.data.batch(range(5)), role.node.trainer
    single.begin(net.nodes["a"].global_model.params)
    sharded.begin(role.node.global_model.params)
    seen["loss_gap"] = abs(sharded.backward(batch) - single.backward(batch))
    ours, theirs = sharded.stepped["lm_head.weight"].grad, single.stepped["lm_head.weight"].grad
    seen["gradient_gap"] = ((ours - theirs[: len(ours)]).abs().max() / theirs.abs().max()).item()
    sharded.drop_gradient()

    # And a whole update, from fresh optimizers, with the clip at work.
    sharded.reset()
    single.adopt(sharded.manifest)
    updates = []
    for trainer, node in (sharded, role.node), (single, net.nodes["a"]):
        trainer.train(node.global_model.params, 1, [node.data.batch(range(i, i + 5)) for i in (0, 5, 10)])
        dense = sparseloco.decompress(
            trainer.compress(node.global_model.params), node.peer_client.layout.shapes
        )
        updates.append(torch.cat([tensor.flatten() for tensor in dense.values()]))
    seen["update_cosine"] = torch.cosine_similarity(*updates, dim=0).item()

    # As after a kill between seal and upload, and from a checkpoint that one process wrote.
    role = mine(net, "sharded", factory, folder / "state")
    after = role.node.trainer.state()
    seen["resumed"] = before.keys() == after.keys() and all(torch.equal(before[n], after[n]) for n in before)
    seen["files"] = sorted(path.name for path in role.disk.folder.iterdir())

    meddler.fall_behind(role.disk.folder, net.run.id, role.node.hotkey, 2)
    seen["said"] = []
    sink = logger.add(seen["said"].append, format="{message}", filter=lambda r: "Resumed" in r["message"])
    mine(net, "sharded", factory, folder / "state")
    logger.remove(sink)
    net.finish(3)
    meddler.spoil()
    net.finish(6)
    seen["verdicts"] = [net.entry(window, "sharded").verdict.code for window in range(7)]
    seen["gathered"] = sum("sharded" in net.gathered(window) for window in range(7))
    seen["diverged"] = [line for line in log if "diverged" in line]
    return seen | {"hashes": hashes(net)}


def under_muon(folder, factory, architecture, **sizes):
    """Both kinds of trainer from one start, the sharded one with a restart halfway."""
    inner, spec = (
        TINY.inner.model_copy(update={"optimizer": "muon", "steps": 1}),
        describe(architecture, **sizes),
    )
    manifest = ToyNet.draft(inner=inner, model=spec).manifest.doc
    batches = torch.randint(50, (4, 8, 12), generator=torch.Generator().manual_seed(0))
    start, (single, _) = seeded(spec, 0), ONE_RANK.for_miner(manifest, 4, DeviceConfig())

    def fresh():
        trainer, weights = factory.for_miner(manifest, 4, DeviceConfig())
        for name, whole in start.items():
            weights.put(name, whole)
        return trainer, weights.params

    sharded, master = fresh()
    sharded.train(master, 1, batches[:2])
    factory.saver(sharded).begin(folder, "ab" * 32, "miner", 1)
    assert factory.saver(sharded).ended(timeout_s=60)
    sharded, master = fresh()
    factory.saver(sharded).load(folder, "ab" * 32, "miner")
    sharded.train(master, 2, batches[2:])
    single.train(start, 1, batches[:2])
    single.train(start, 2, batches[2:])

    factory.crew.shared["meddler"].expose()
    trained = factory.crew.shared["trained"]
    return {
        name: ((trained._whole(name) - param).norm() / (param - start[name]).norm()).item()
        for name, param in single.params.items()
        if name in single.hidden
    }


def as_a_validator(folder, factory, **changes):
    net = Net(folder, "ab", validator=False, voters={"v": 60, "w": 40}, **RUN | changes)
    net.add("v", Validator, 60, factory=factory, micro_batch=MICRO_BATCH)
    net.add("w", Validator, 40, micro_batch=MICRO_BATCH)
    net.finish(2)
    records = [[net.record(window, name) for name in "vw"] for window in range(3)]
    seen = {
        "gap": max(largest_gap(plain(v.evidence), plain(w.evidence)) for v, w in records),
        "scored": [len(v.evidence.measurement.scores) for v, _ in records],
        "same_steps": all(v.proposed == w.proposed and v.proposed.updates for v, w in records),
        "hashes": hashes(net),
        "replays": net.replay().mismatch is None,
    }
    saved, like = net.nodes["v"].checkpoints.saved[-1].model, net.nodes["a"].global_model.params
    loaded = checkpoint_files.read(
        checkpoint_files.Source(net.store("a"), "folder:v"), net.run.paths, saved, like
    )
    parts = net.store("v").sizes(net.run.paths.checkpoint_index(saved).removesuffix("index.json"))
    return seen | {"checkpoint_loads": sparseloco.model_hash(loaded) == saved, "parts": len(parts) - 1}


def as_a_large_model_comes_and_goes(folder, factory, meddler):
    """Each rank's peak while it is built, saved and loaded, as a share of the whole model."""
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 40, "num_attention_heads": 2}
    manifest = draft(**RUN).manifest.doc.model_copy(update={"model": describe(vocab_size=256, **sizes)})
    store, paths = FolderStore(folder, "large"), RunPaths("0" * 16)
    meddler.peaks()
    _, weights = factory.for_validator(manifest, None, MICRO_BATCH, DeviceConfig())
    weights.save(store, paths)
    weights.load(store, store.address, paths, weights.hash(), precious=False)
    return [peak / (4 * int(weights.layout.sizes.sum())) for peak in meddler.peaks()]


def as_a_rank_dies(folder, factory, meddler):
    net = Net(folder / "dying", "", **RUN)
    net.register("sharded")
    role = mine(net, "sharded", factory, folder / "dying" / "state")
    meddler.die()
    errors = []
    for attempt in lambda: net.finish(0), role.node.global_model.master.hash:
        try:
            attempt()
        except RankFailed:
            errors.append("raised")
    role.close()
    return errors


def main(folder):
    torch.set_num_threads(1)
    log = []
    logger.remove()
    logger.add(log.append, level="WARNING", format="{message}")
    with joined(DeviceConfig(checkpointed=True)) as factory:
        crew, meddler = factory.crew, Meddler(factory.crew)
        shard = factory._shard
        factory._shard = lambda *args: (shard(*args), crew.shared.update(meddler=meddler))[0]
        if crew.rank:
            return crew.serve()
        gpt2 = {"architecture": "gpt2", "sizes": {"n_embd": 32, "n_layer": 1, "n_head": 2}, "vocabulary": 301}
        seen = {
            "miner": as_a_miner(folder, factory, meddler, log),
            "llama": as_a_validator(folder / "llama", factory),
            "tied": as_a_validator(folder / "tied", factory, **gpt2),
            "peaks": as_a_large_model_comes_and_goes(folder, factory, meddler),
            "muon": {
                name: under_muon(folder / name / "state", factory, architecture, **sizes)
                for name, (architecture, sizes) in MUON_MODELS.items()
            },
            "dying": as_a_rank_dies(folder, factory, meddler),
        }
        (folder / "seen.json").write_text(json.dumps(seen | {"log": log}))
        os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
