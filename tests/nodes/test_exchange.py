"""Between the commit block and the tally: mirrors, signed votes, and miners that train on meanwhile."""

import pytest

from neurons.arena.strategies import STRATEGIES
from neurons.miner import Miner
from neurons.protocol.documents import read_signed, sign
from neurons.protocol.manifest import InnerSpec
from neurons.protocol.uploads import LENGTH, PREFIX_BYTES, Header
from neurons.protocol.votes import Vote
from neurons.storage import StoreError
from neurons.training import throughput
from tests.nodes.harness import Failing, Net, ToyNet, draft


class Watched(Miner):
    """It notes the chain's head whenever it begins a window's training, and the step that it begins from."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.begun = []

    def _begin(self, start):
        self.begun.append((start.window.number, self.chain.head(), start.parent))
        return super()._begin(start)


def is_vote(address, key):
    return key.endswith("/vote.json")


def uploads(net, name, windows):
    """The headers, which name the payloads and the states."""
    files = (net.path(name, net.run.paths.upload(window)).read_bytes() for window in windows)
    return [read_signed(Header, data[4 : 4 + LENGTH.unpack_from(data)[0]]).doc for data in files]


@pytest.mark.parametrize("stakes", [(100,), (40, 30, 30)])
def test_a_miner_begins_the_next_window_before_the_others_proposals_are_due(tmp_path, stakes):
    net = ToyNet(tmp_path, "bc", stakes)
    miner = net.add("a", Watched)
    net.finish(4)
    assert [window for window, _, _ in miner.begun] == list(range(6))
    for window, head, _ in miner.begun[2:]:
        assert net.window(window - 1).reveal < head < net.window(window - 1).propose
    assert len(net.hashes()) == 1 and net.applied() == 5


def test_a_head_start_changes_no_byte_of_an_update(tmp_path):
    ahead, behind = Net(tmp_path / "ahead", "b"), Net(tmp_path / "behind", "b")
    early = ahead.add("a", Watched)
    late = behind.add("a", Watched, store={"read": Failing(is_vote)})
    for net in ahead, behind:
        net.finish(3)
    assert early.begun[2][1] < ahead.window(2).open < late.begun[2][1]
    assert uploads(ahead, "a", range(4)) == uploads(behind, "a", range(4))


def signs_another_step(net):
    """A hook under which the only voter's signed vote is for a step that lacks one of the updates."""

    def read(real, address, key, **options):
        data = real(address, key, **options)
        if not (data and is_vote(address, key)):
            return data
        vote = read_signed(Vote, data).doc
        step = vote.step.model_copy(update={"updates": vote.step.updates[:1]})
        return sign(vote.model_copy(update={"step": step}), net.key("v")).data

    return read


def test_a_miner_that_began_on_a_losing_step_begins_again_and_loses_nothing(tmp_path):
    fooled, plain = Net(tmp_path / "fooled", "b"), Net(tmp_path / "plain", "b")
    miner = fooled.add("a", Watched, store={"read": signs_another_step(fooled)})
    plain.add("a")
    for net in fooled, plain:
        net.finish(4)
    assert len({parent for window, _, parent in miner.begun if window == 2}) == 2
    assert uploads(fooled, "a", range(5)) == uploads(plain, "a", range(5))
    assert fooled.hashes() == plain.hashes() and "a" in fooled.paid(3)


@pytest.mark.parametrize("signer", ["x", "a"])
def test_a_miner_does_not_begin_on_the_word_of_a_minority_or_of_a_stranger(tmp_path, signer):
    net = ToyNet(tmp_path, "b", (40, 40, 20))

    def read(real, address, key, **options):
        if not is_vote(address, key) or not (data := real("folder:x", key, **options)):
            return real(address, key, **options)
        vote = read_signed(Vote, data).doc
        return sign(vote.model_copy(update={"voter": net.hotkey(signer)}), net.key(signer)).data

    miner = net.add("a", Watched, store={"read": read})
    net.finish(3)
    assert all(head > net.window(window).open for window, head, _ in miner.begun)
    assert len(net.hashes()) == 1 and net.applied() == 4


def test_a_bucket_that_serves_only_a_few_reads_costs_its_miner_no_pay(tmp_path):
    """Six miners want each update, and three validators want it twice. The bucket serves it six times."""
    net, readers = ToyNet(tmp_path, "", (40, 30, 30), gathered=6), {}

    def throttled(name):
        def read(real, address, key, **options):
            if address == "folder:a" and "/uploads/" in key and name != "a":
                readers.setdefault(key, []).extend([name] * (options["limit"] > PREFIX_BYTES))
                if len(readers[key]) > 6:
                    raise StoreError("slow down")
            return real(address, key, **options)

        return {"read": read}

    for name in "vwx":
        net.boot(name, type(net.nodes[name]), store=throttled(name))
    for name in "abcdef":
        net.add(name, store=throttled(name))
    net.finish(4)
    assert {name for names in readers.values() for name in names} == set("vwx")
    weights = net.record(3).weights
    assert weights[net.hotkey("a")] == pytest.approx(weights[net.hotkey("b")], rel=0.02)
    assert all("a" in net.gathered(window) for window in range(4)) and len(net.hashes()) == 1


@pytest.mark.parametrize(("batch", "step_s"), [(96, 0.0), (128, 0.0), (96, 5.0)])
def test_auto_slices_fill_95_percent_of_the_time_on_any_device_in_range(batch, step_s):
    manifest = draft().manifest.doc
    inner = InnerSpec(steps=30, batch=batch, lr=1e-3, warmup_steps=0)
    data = manifest.data.model_copy(update={"max_slices": 8})
    manifest, seconds = manifest.model_copy(update={"inner": inner, "data": data}), 1600.0
    for hundredths in range(100, 801):
        sequence_s = (seconds - inner.steps * step_s) / (inner.slice_sequences * hundredths / 100)
        taken_s = inner.steps * (
            step_s + throughput.batch(manifest, seconds, sequence_s, step_s) * sequence_s
        )
        assert 0.95 * seconds <= taken_s <= seconds * (1 + 1e-9)


def test_a_claim_between_two_slices_is_audited_and_paid_for_its_sequences(tmp_path):
    net = Net(tmp_path, "ab")
    net.nodes["a"].extra = 3
    weights = net.finish(4).record(3).weights
    assert net.entry(2, "a").work == 1.75
    assert weights[net.hotkey("a")] == pytest.approx(1.75 * weights[net.hotkey("b")], rel=0.03)


def test_a_mirror_that_shows_only_headers_is_given_up_before_the_vote(tmp_path):
    net, served = ToyNet(tmp_path, "bc", (40, 30, 30)), []

    def read(real, address, key, **options):
        if "/mirror/" in key and options["limit"] > PREFIX_BYTES:
            served.append(address)
            if address == served[0]:
                raise StoreError("it hangs")
        return real(address, key, **options)

    miner = net.add("a", Watched, store={"read": read})
    net.finish(0)
    assert served.count(served[0]) == 1 and len(served) == 1 + 3
    assert miner.begun[1][1] < net.window(0).close and len(net.hashes()) == 1


def test_a_miner_that_stops_early_is_allotted_only_what_it_used(tmp_path):
    net = Net(tmp_path, "")
    net.add("short", STRATEGIES["honest_short"])
    ((_, sequences),) = net.finish(0).record(0).proposed.next_allotment.shares
    assert sequences == 20 * net.entry(0, "short").work < 20
