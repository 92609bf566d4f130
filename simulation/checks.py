"""What must hold after every window. Votes and weights are counted here again, apart from the nodes' code."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping

import sparseloco
from neurons import protocol
from neurons.audit.ledger import Ledger, Mismatch
from neurons.protocol.commitments import Board, Kind
from neurons.protocol.documents import FormatError, sha256
from neurons.protocol.records import Record
from neurons.protocol.steps import Step
from neurons.protocol.windows import Window
from neurons.run import Run
from simulation.member import Member
from simulation.outside import World

QUORUM = 0.1
REMEMBERED = 16  # records


class Violation(BaseException):
    """It passes through the nodes' handlers, since some checks are made within their calls."""


class Referee:
    """It sees every close, and so always knows the head."""

    def __init__(self, world: World, run: Run) -> None:
        self.world, self.head = world, run.id
        self.moved_in = -1  # the last window whose winner had updates
        self.outcomes = Counter[str]()

    def close(self, run: Run, window: Window) -> None:
        state = self.world.chain.state(window.close)
        stakes = {hotkey: neuron.stake for hotkey, neuron in state.neurons.items() if neuron.permit}
        votes = Counter[str]()
        for hotkey, vote in Board.read(state.slots, run.keys.run).of(Kind.VOTE, window.number).items():
            votes[vote.digest] += stakes.get(hotkey, 0)
        won = [digest for digest, stake in votes.items() if 2 * stake > votes.total()]
        if not won or votes.total() < QUORUM * sum(stakes.values()):
            self.outcomes["no winner"] += 1
            return
        before, self.head = self.head, won[0]
        copies = (site.objects.get(run.keys.step(self.head)) for site in self.world.sites.values())
        if (data := next(filter(None, copies), None)) is None:
            self.outcomes["withheld"] += 1
            return
        step = Step.decode(data)
        self.outcomes["bridged" if step.parent != before else "step" if step.updates else "empty"] += 1
        if step.updates:
            self.moved_in = window.number

    def require_one_model(self, members: Iterable[Member], window: Window, everyone: bool) -> None:
        """Of those that take themselves to be up to date. With `everyone`, all must be."""
        hashes = {}
        for member in members:
            replica = member.node.replica if member.node else None
            if replica and replica.arrived and replica.bearing.window == window.number - 1:
                hashes[member.name] = sparseloco.model_hash(replica.params)[:8]
            elif everyone:
                raise Violation(f"{member.name} is still not at the head")
        if len(set(hashes.values())) > 1:
            raise Violation(f"nodes that are up to date hold different models: {hashes}")


class Auditor:
    """Replays one validator's records as they are written."""

    def __init__(self, validator: Member, run: Callable[[], Run], miners: Callable[[], list[Member]]) -> None:
        self.validator, self.run, self.miners = validator, run, miners
        self.ledger = Ledger(run().signed, validator.hotkey)
        self.recent: deque[Record] = deque(maxlen=REMEMBERED)
        self.digest = ""  # of all that it has recorded
        validator.site.on_write, validator.site.on_weights = self._written, self._weights_set

    def _written(self, key: str, data: bytes) -> None:
        run, name = self.run(), self.validator.name
        if not key.startswith(run.keys.folder("records")):
            return
        if (held := self.validator.site.objects.get(key)) is not None:
            if held != data:
                raise Violation(f"{name} wrote over {key}")
            return
        self.ledger.terms = run.terms
        try:
            record = self.ledger.enter(int(key.removesuffix(".json").rpartition("/")[2]), data)
        except (Mismatch, FormatError) as error:
            raise Violation(f"the records of {name} do not replay: {error}") from error
        if not math.isclose(math.fsum([*record.weights.values(), record.burned]), 1, abs_tol=1e-6):
            raise Violation(f"the weights that {name} recorded do not sum to 1")
        self._require_fair(record)
        self.recent.append(record)
        self.digest = sha256(f"{self.digest}{self.ledger.link}".encode())

    def _require_fair(self, record: Record) -> None:
        """A miner with no trouble of its own must pass, once it has sealed or has passed the last time."""
        since = self.run().terms.window(max(record.window - 1, 0)).open
        for miner in self.miners():
            entry, last = (
                record.entry(miner.hotkey),
                self.recent[-1].entry(miner.hotkey) if self.recent else None,
            )
            if (
                entry is None
                or miner.troubled_at >= since
                or not (entry.sealed or (last and last.verdict.ok))
            ):
                continue
            if not entry.verdict.ok or miner.hotkey in record.evidence.probe.forfeits:
                raise Violation(
                    f"{self.validator.name} penalised {miner.name} in window {record.window} "
                    f"for no fault of its own: {entry.verdict}"
                )

    def _weights_set(self, weights: Mapping[int, float], version_key: int) -> None:
        world, node = self.validator.world, self.validator.node
        assert node
        neurons = world.chain.state(world.final).neurons
        uids = {(neuron.hotkey, neuron.registered_at): neuron.uid for neuron in neurons.values()}
        epoch = math.ceil(world.chain.limits.tempo_blocks / node.manifest.timing.window_blocks)
        records, due = list(self.recent)[-epoch:], dict[int, float]()
        for record in records:
            paid = [(uids.get(e.identity), record.weights.get(e.hotkey)) for e in record.evidence.entries]
            for uid, share in [*paid, (neurons[world.chain.owner_hotkey].uid, record.burned)]:
                if uid is not None and share:
                    due[uid] = due.get(uid, 0.0) + share / len(records)
        if due.keys() != weights.keys() or not all(math.isclose(weights[uid], due[uid]) for uid in due):
            raise Violation(f"{self.validator.name} set {dict(weights)}, but its records give {due}")
        if version_key != protocol.VERSION:
            raise Violation(f"{self.validator.name} set weights with version key {version_key}")
