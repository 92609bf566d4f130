"""What each of two ranks runs. Rank 0 plays sharded and plain nodes side by side, and reports what it saw."""

import gc
import json
import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from loguru import logger

import sparseloco
from gauntlet.policies import LATEST
from neurons.checkpoint import checkpoint_files
from neurons.protocol.lr_schedule import window_rates
from neurons.protocol.manifest import AgreementSpec
from neurons.protocol.paths import RunPaths
from neurons.storage.folder import FolderStore
from neurons.training.devices import DeviceConfig
from neurons.training.distributed.join import join
from neurons.training.distributed.rank_group import RankFailed, collective
from neurons.training.factory import ONE_RANK, ModelFactory
from neurons.training.master_params import MasterParams
from neurons.training.model import describe, seeded
from neurons.training.muon import hidden_matrices
from neurons.training.ranks import Ranks
from neurons.training.repeat import ClaimedWindow, finish, repeat
from neurons.training.rounded_state import StateCodec
from neurons.validator import Validator
from tests.nodes.harness import TINY, Net, ToyNet, draft

CHECKPOINTED = DeviceConfig(checkpointed=True)
# 4,301 rows of 64 make two segments, and the shards part inside the first, in the middle of a tile.
RUN = {
    "vocabulary": 4301,
    "sizes": {**TINY.sizes, "hidden_size": 64, "intermediate_size": 75, "num_hidden_layers": 2},
    "inner": TINY.inner.model_copy(update={"steps": 2, "batch": 5}),
    "policy": LATEST["hardened"].model_copy(update={"sample": 5}),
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
    """Looks into every rank, and injects faults into the second."""

    def __init__(self, group):
        self.group = group
        self.since = 0
        group.share(self)

    @collective
    def spoil(self, trainer):
        if self.group.rank:
            next(iter(trainer.optimizer.state.values()))["exp_avg"].fill_(math.nan)

    @collective
    def held(self, master):
        """Each rank's count of parameters."""
        return self.group.all_gather(sum(shard.numel() for shard in master.params.values()))

    @collective
    def peaks(self):
        """By how many bytes each rank's memory has peaked above what it was at the last call."""
        self.group.collect_garbage()
        status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
        peak, now = (1024 * int(status[name].split()[0]) for name in ("VmHWM", "VmRSS"))
        Path("/proc/self/clear_refs").write_text("5")
        grown, self.since = peak - self.since, now
        return self.group.all_gather(grown)

    @collective
    def alive(self, kind):
        """How many objects of the class with this name each rank holds."""
        return self.group.all_gather(sum(type(each).__name__ == kind for each in gc.get_objects()))

    @collective
    def expose(self, trainer):
        """The trainer's own parameters, so that rank 0 can gather them."""
        return MasterParams(trainer.params, self.group, trainer.shards)

    @collective
    def hash_from_another_thread(self, master):
        """While this call is under way."""
        return refusal_in_a_thread(master.hash)

    @collective
    def die(self):
        if self.group.rank:
            os._exit(3)


def refusal(call):
    try:
        call()
    except RuntimeError as error:
        return str(error)


def refusal_in_a_thread(call):
    with ThreadPoolExecutor() as pool:
        return pool.submit(refusal, call).result()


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


def audits(record):
    return [(result.window, result.outcome) for result in record.evidence.audits.results]


def measured(record):
    """An audit's errors are left out, since one value that rounds the other way shows in them."""
    return plain(record.evidence.model_copy(update={"audits": None}))


def started(factory, manifest, start, micro_batch):
    """A trainer, and its θ."""
    device_config = CHECKPOINTED if factory.group.size > 1 else DeviceConfig()
    trainer, master = factory.for_miner(manifest, micro_batch, device_config)
    for name, whole in start.items():
        master.put(name, whole)
    return trainer, master.params


def load(trainer, parts):
    trainer.reset()
    list(StateCodec(trainer).load(parts.__getitem__))


def resources_of(factory, **more):
    """The resources of a sharded node."""
    return {"factory": factory, "micro_batch": MICRO_BATCH, "device_config": CHECKPOINTED, **more}


def mine(net, name, factory, folder):
    return net.boot(name, resources=resources_of(factory, state_dir=folder))


def as_a_miner(folder, factory, meddler, log):
    net, seen = Net(folder / "miner", "a", **RUN), {}
    net.register("sharded")
    miner = mine(net, "sharded", factory, folder / "state")
    net.amend(terms={"k": 100}, link_mbps=1000)
    net.finish(2)
    seen["held"], seen["parameters"] = (
        meddler.held(miner.global_model.master),
        int(net.nodes["a"].peer_client.layout.sizes.sum()),
    )

    before = {name: tensor.clone() for name, tensor in miner.trainer.state().items()}

    # One gradient from the same start, by both kinds of trainer.
    single, _ = ONE_RANK.for_miner(net.run.manifest, MICRO_BATCH, DeviceConfig())
    batch, sharded = miner.data.batch(range(5)), miner.trainer
    single.begin(net.nodes["a"].global_model.params)
    sharded.begin(miner.global_model.params)
    seen["loss_gap"] = abs(sharded.backward(batch) - single.backward(batch))
    ours, theirs = sharded.stepped["lm_head.weight"].grad, single.stepped["lm_head.weight"].grad
    seen["gradient_gap"] = ((ours - theirs[: len(ours)]).abs().max() / theirs.abs().max()).item()
    sharded.drop_gradient()

    # And a whole update, from fresh optimizers, with the clip at work.
    sharded.reset()
    updates = []
    for trainer, node in (sharded, miner), (single, net.nodes["a"]):
        theta, batches = node.global_model.params, [node.data.batch(range(i, i + 5)) for i in (0, 5, 10)]
        trainer.inner_steps(theta, batches, window_rates(node.manifest, 1))
        payload = trainer.compress(trainer.pseudo_gradient(theta), node.manifest.outer.k)
        dense = sparseloco.decompress(payload, node.peer_client.layout.shapes)
        updates.append(torch.cat([tensor.flatten() for tensor in dense.values()]))
    seen["update_cosine"] = torch.cosine_similarity(*updates, dim=0).item()

    # As after a kill between commit and upload, and from a checkpoint that one process wrote.
    miner = mine(net, "sharded", factory, folder / "state")
    after = miner.trainer.state()
    seen["resumed"] = before.keys() == after.keys() and all(torch.equal(before[n], after[n]) for n in before)
    seen["files"] = sorted(path.name for path in miner.states.folder.iterdir())

    net.finish(3)
    meddler.spoil(miner.trainer)
    net.finish(6)
    seen["verdicts"] = [net.entry(window, "sharded").verdict.code for window in range(7)]
    seen["gathered"] = sum("sharded" in net.gathered(window) for window in range(7))
    seen["audits"] = [result for window in range(7) for result in audits(net.record(window))]
    seen["diverged"] = [line for line in log if "diverged" in line]
    return seen | {"hashes": hashes(net)}


def under_muon(factory, meddler, architecture, **sizes):
    """Both kinds of trainer from one start, the sharded one with a restart halfway."""
    inner, spec = (
        TINY.inner.model_copy(update={"optimizer": "muon", "steps": 1}),
        describe(architecture, **sizes),
    )
    manifest = ToyNet.draft(inner=inner, model=spec).manifest.doc
    batches = torch.randint(50, (4, 8, 12), generator=torch.Generator().manual_seed(0))
    start, (single, _) = seeded(spec, 0), ONE_RANK.for_miner(manifest, 4, DeviceConfig())

    gaps = dict.fromkeys(hidden_matrices(single.model), 0.0)
    parts = None
    for applied, window in enumerate(batches.split(2), 1):
        sharded, theta = started(factory, manifest, start, 4)
        for trainer, begin in (sharded, theta), (single, start):
            if parts:
                load(trainer, parts)
            trainer.inner_steps(begin, window, window_rates(manifest, applied))
        parts, trained = list(StateCodec(sharded).round()), meddler.expose(sharded)
        for name in gaps:
            param = single.params[name]
            gap = (trained.get(name) - param).norm() / (param - start[name]).norm()
            gaps[name] = max(gap.item(), gaps[name])
    return gaps


def across_ranks(factory, optimizer):
    """Each kind of trainer does two windows, and the other kind audits the second."""
    inner = RUN["inner"].model_copy(update={"optimizer": optimizer})
    manifest = draft(**RUN | {"inner": inner}).manifest.doc
    windows = torch.randint(4301, (3, 2, 5, 12), generator=torch.Generator().manual_seed(0))
    start, rates = seeded(manifest.model, 0), window_rates(manifest, 1)
    two, one = (started(each, manifest, start, MICRO_BATCH) for each in (factory, ONE_RANK))

    def train(trainer, theta, batches):
        losses = trainer.inner_steps(theta, batches, rates)
        payload = trainer.compress(trainer.pseudo_gradient(theta), manifest.outer.k)
        return losses, sparseloco.Payload(payload, trainer.shards.layout), list(StateCodec(trainer).round())

    def fault(trainer, theta, batches, claimed, rules=manifest.policy):
        pieces = repeat(trainer, theta, batches, rates, claimed, rules)
        return manifest.policy.fault(finish(pieces))

    seen = {}
    for name, miner, auditor in ("two on one", two, one), ("one on two", one, two):
        miner[0].reset()
        *_, before = train(*miner, windows[0])
        losses, payload, after = train(*miner, windows[1])
        claimed = ClaimedWindow(
            start=before.__getitem__, end=after.__getitem__, losses=losses, payload=payload
        )
        seen[name] = {
            # The states' own rounding misses these tolerances, so it is also run in the other precision.
            "near miss": fault(*auditor, windows[1], claimed, manifest.policy.scaled(0.04)),
            "honest": fault(*auditor, windows[1], claimed),
            "other data": fault(*auditor, windows[2], claimed),
        }
        for trainer, _ in two, one:
            load(trainer, after)
        seen[name]["same state"] = list(StateCodec(two[0]).round()) == list(StateCodec(one[0]).round())
    return seen


def as_a_validator(folder, factory, **changes):
    net = Net(folder, "ab", validator=False, voters={"v": 60, "w": 40}, **RUN | changes)
    net.add("v", Validator, 60, resources=resources_of(factory))
    net.add("w", Validator, 40, resources={"micro_batch": MICRO_BATCH})
    net.finish(2)
    records = [[net.record(window, name) for name in "vw"] for window in range(3)]
    seen = {
        "gap": max(largest_gap(measured(v), measured(w)) for v, w in records),
        "scored": [len(v.evidence.measurement.scores) for v, _ in records],
        "audits": [[result for pair in records for result in audits(pair[i])] for i in (0, 1)],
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
    _, master = factory.for_validator(manifest, None, MICRO_BATCH, CHECKPOINTED)
    model = checkpoint_files.save(store, paths, master)
    checkpoint_files.load(checkpoint_files.Source(store, store.address), paths, model, master)
    return [peak / (4 * int(master.layout.sizes.sum())) for peak in meddler.peaks()]


def as_calls_are_misused(factory, meddler):
    _, master = factory.for_miner(draft().manifest.doc, MICRO_BATCH, CHECKPOINTED)
    before = master.hash()
    return {
        "between calls": refusal_in_a_thread(master.hash),
        "during a call": meddler.hash_from_another_thread(master),
        "made on one rank": refusal(lambda: MasterParams({}, factory.group)),
        "still works": master.hash() == before,
    }


def as_gradients_are_dropped(factory, meddler):
    evaluator, _ = factory.for_validator(draft().manifest.doc, None, MICRO_BATCH, CHECKPOINTED)
    gradients = [evaluator.backward(torch.zeros(2, 4, dtype=torch.int64)) for _ in range(3)]
    held = meddler.alive("Gradient")
    del gradients[1:]
    return [held, meddler.alive("Gradient")]


def as_a_rank_dies(folder, factory, meddler):
    net = Net(folder / "dying", "", **RUN)
    net.register("sharded")
    miner = mine(net, "sharded", factory, folder / "dying" / "state")
    meddler.die()
    errors = []
    for attempt in lambda: net.finish(0), miner.global_model.master.hash:
        try:
            attempt()
        except RankFailed as error:
            errors.append(str(error))
    miner.close()
    return errors


def main(folder):
    torch.set_num_threads(1)
    log = []
    logger.remove()
    logger.add(log.append, level="WARNING", format="{message}")
    with join(Ranks.read(os.environ), "cpu") as group:
        factory, meddler = ModelFactory(group), Meddler(group)
        if group.rank:
            return group.serve()
        gpt2 = {"architecture": "gpt2", "sizes": {"n_embd": 32, "n_layer": 1, "n_head": 2}, "vocabulary": 301}
        seen = {
            "miner": as_a_miner(folder, factory, meddler, log),
            "llama": as_a_validator(folder / "llama", factory),
            "tied": as_a_validator(folder / "tied", factory, **gpt2),
            "peaks": as_a_large_model_comes_and_goes(folder, factory, meddler),
            "muon": {
                name: under_muon(factory, meddler, architecture, **sizes)
                for name, (architecture, sizes) in MUON_MODELS.items()
            },
            "audited": {optimizer: across_ranks(factory, optimizer) for optimizer in ("adamw", "muon")},
            "misused": as_calls_are_misused(factory, meddler),
            "gradients": as_gradients_are_dropped(factory, meddler),
            "dying": as_a_rank_dies(folder, factory, meddler),
        }
        (folder / "seen.json").write_text(json.dumps(seen))
        os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
