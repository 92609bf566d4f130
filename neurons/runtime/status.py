"""A run as anyone can see it, from the chain and the validators' buckets."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from neurons.chain import Chain, Metagraph, Neuron
from neurons.consensus import stalls
from neurons.consensus.fork_choice import HeadTracker
from neurons.consensus.history import HistoryReader
from neurons.consensus.tally import Ballot
from neurons.protocol import summary
from neurons.protocol.certificates import is_majority
from neurons.protocol.commitments import Kind
from neurons.protocol.discovery import posts
from neurons.protocol.lr_schedule import learning_rate
from neurons.protocol.manifest import Manifest
from neurons.protocol.progress import Cause, Stall
from neurons.protocol.records import Record
from neurons.protocol.run import Run
from neurons.protocol.windows import STALLED_BLOCKS
from neurons.records.published import PublishedRecords
from neurons.storage import Store

ACTIVE_WINDOWS = 2  # a validator whose last vote is older than this has stopped

Json = dict[str, Any]


@dataclass(frozen=True)
class Quorum:
    active: tuple[str, ...]  # the voters that have voted lately
    absent: tuple[str, ...]
    share: float  # of the voters' weight that is active
    met: bool

    @classmethod
    def read(cls, run: Run, chain: Chain, stall: Stall | None, joining: str | None = None) -> "Quorum":
        block, voters = chain.finalized(), run.manifest.voters
        slots = chain.commitments(block)
        since = block - ACTIVE_WINDOWS * run.manifest.timing.window_blocks
        # Votes alone, since an owner who never validates has named a bucket too. Those in the last run
        # count, since their validators are on their way to this one.
        heard = {
            h for h, post in posts(chain, block).items() if post.kind is Kind.VOTE and slots[h].block >= since
        }
        if stall and stall.cause is Cause.VOTERS_ABSENT:
            heard -= set(stall.voters)
        active = tuple(hotkey for hotkey in voters if hotkey in heard or hotkey == joining)
        absent = tuple(hotkey for hotkey in voters if hotkey not in active)
        return cls(active, absent, _share(active, voters), is_majority(active, voters))

    def __str__(self) -> str:
        if not self.active:
            return "no voter has voted lately"
        return f"voters with {self.share:.0%} of the weight are voting, and a step needs over half"


@dataclass(frozen=True)
class RunProgress:
    """How far the model has come, found as a node that joins would find it."""

    step: int
    stall: Stall | None = None

    @classmethod
    def read(cls, run: Run, chain: Chain, store: Store) -> "RunProgress":
        block = chain.finalized()
        window = run.manifests.at(block)
        if block < window.open:
            return cls(0)
        history = HistoryReader(run.at(window.number), store)
        tracker = HeadTracker(chain, history, must_be_sure=True)
        try:
            head = tracker.head(window)
        except stalls.Stalled as error:
            return cls(tracker.final.applied, Stall(window=window.number, cause=error.cause))
        if head.applied < run.manifest.outer.steps and chain.head() - block > STALLED_BLOCKS:
            return cls(head.applied, Stall(window=window.number, cause=Cause.NO_FINALITY))
        return cls(head.applied, stalls.diagnose(history, tracker.ballot, head))


def look(run: Run, chain: Chain, store: Store) -> Json:
    """What `gauntlet status --json` prints."""
    block = chain.finalized()
    graph, ballot, window = chain.metagraph(block), Ballot.read(run, chain, block), run.manifests.at(block)
    feedback = PublishedRecords(store, run.id, ballot.addresses)
    record, catalog = feedback.latest_record(), next(feedback.catalogs(), None)
    saved = catalog.checkpoints[-1] if catalog else None
    if run.manifest.voters:
        progress = RunProgress.read(run, chain, store)
    else:  # a run of protocol 1 has no certificates
        progress = RunProgress(max(_step_after(record), saved.applied if saved else 0))
    step, stall = progress.step, progress.stall
    quorum = Quorum.read(run, chain, stall)
    phase, deadline = window.phase(block) if block >= window.open else ("waiting", window.open)
    finished = step >= run.manifest.outer.steps
    every, may_validate = posts(chain, block), {*ballot.voters, *ballot.permitted}
    buckets = {h: every[h].address for h in every if h in may_validate and every[h].kind is not Kind.UPDATE}
    validators = [
        _validator(graph.neurons[h], graph, ballot, quorum, block) | {"address": buckets[h]} for h in buckets
    ]
    ages = [v["weights_age_blocks"] for v in validators if v["weights_age_blocks"] is not None]
    sealers = every.keys() - buckets.keys()
    return {
        "run": run.id,
        "name": run.manifest.name,
        "policy": run.manifest.policy.name,
        "revision": run.revision,
        "amendments": [
            c.model_dump(mode="json") | {"differences": run.manifests.describe(c)}
            for c in run.manifests.effective
        ],
        "block": block,
        "block_time_s": chain.block_time_s,
        "window": window.number,
        "phase": "finished" if finished else phase,
        "phase_ends_in_blocks": None if finished else deadline - block,
        "step": step,
        "steps": run.manifest.outer.steps,
        "training": _training(run.manifest, step),
        "loss": record.loss if record else None,
        "loss_step": record.proposed.applied if record else None,  # the model that its window started from
        "checkpoint": saved.model_dump() if saved else None,
        "recorded_window": record.window if record else None,
        "recorded_by": record.validator if record else None,
        "burned_share": record.burned if record else None,
        "quorum": {"met": quorum.met, "share": quorum.share, "needed": 0.5},
        "voters": list(ballot.voters),
        "stalled": stall and stall.as_json(),
        "weights_age_blocks": min(ages, default=None),
        "validators": validators,
        "miners": [
            _miner(neuron, graph, record, block)
            for hotkey, neuron in graph.neurons.items()
            if hotkey not in buckets and (hotkey != graph.owner_hotkey or hotkey in sealers)
        ],
    }


def _training(manifest: Manifest, step: int) -> Json:
    inner, steps, data = manifest.inner, manifest.outer.steps, manifest.data
    return {
        "summary": summary.training(inner, steps, data),
        **summary.options(inner, steps, data),
        "learning_rate": learning_rate(manifest, step, 0),
        "on_final_data": data.is_final(step),
    }


def _step_after(record: Record | None) -> int:
    if record is None:
        return 0
    proposed = record.proposed
    return proposed.applied + (record.winner == proposed.digest and bool(proposed.updates))


def _share(hotkeys: Iterable[str], weights: Mapping[str, int]) -> float:
    held = sum(weights.get(hotkey, 0) for hotkey in hotkeys)
    return held / sum(weights.values()) if held else 0.0


def _validator(neuron: Neuron, graph: Metagraph, ballot: Ballot, quorum: Quorum, block: int) -> Json:
    has_set = neuron.weights_set_at > neuron.registered_at
    return {
        "uid": neuron.uid,
        "hotkey": neuron.hotkey,
        "stake_share": _share([neuron.hotkey], {h: graph.neurons[h].stake for h in ballot.permitted}),
        "vote_share": _share([neuron.hotkey], ballot.voters),
        "voting": neuron.hotkey in quorum.active,
        "weights_age_blocks": block - neuron.weights_set_at if has_set else None,
    }


def _miner(neuron: Neuron, graph: Metagraph, record: Record | None, block: int) -> Json:
    entry = record.entry(neuron.hotkey) if record else None
    if entry and entry.registered_at != neuron.registered_at:
        entry = None
    return {
        "uid": neuron.uid,
        "hotkey": neuron.hotkey,
        "verdict": entry.verdict.code.value if entry else None,
        "reason": entry.verdict.reason if entry else None,
        "pay_share": record.weights.get(neuron.hotkey, 0.0) if record and entry else 0.0,
        "incentive": neuron.incentive,
        "immune_blocks": max(neuron.registered_at + graph.immunity_blocks - block, 0),
    }
