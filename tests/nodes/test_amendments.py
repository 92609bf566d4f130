"""The owner changes a running run, and the model and the standings carry over."""

import math
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gauntlet.evidence import Code
from gauntlet.policies.hardened_state import AuditState
from neurons.common.errors import UserError
from neurons.protocol.amendments import Amendment, Amendments, ManifestHistory
from neurons.protocol.documents import sign
from neurons.protocol.manifest import AgreementSpec
from neurons.protocol.windows import Phases
from neurons.replay.replay import replay
from neurons.sandbox.subnet import OWNER, throwaway_key
from neurons.validator import Validator
from tests.nodes.harness import Failing, Net, draft

RARE_CHECKPOINTS = AgreementSpec(checkpoint_steps=100)  # so that a joiner applies steps of both revisions
EVERYTHING = {
    "window": 3,
    "policy": "paper",
    "parameters": {"sample": 8},
    "terms": {"burn": 0.5, "inner_steps": 3, "k": 512},
    "phases": {"train_blocks": 25, "propose_blocks": 7, "vote_blocks": 8},
}


@pytest.fixture(scope="module")
def crossed(tmp_path_factory):
    net = Net(tmp_path_factory.mktemp("crossed"), "ab", agreement=RARE_CHECKPOINTS).finish(0)
    return net.amend(**EVERYTHING).finish(5)


def test_every_term_changes_at_the_named_window_and_no_miner_fails(crossed):
    before, after = crossed.record(2), crossed.record(3)
    assert [(r.proposed.revision, r.policy.name) for r in (before, after)] == [(0, "hardened"), (1, "paper")]
    assert len(after.evidence.measurement.random_before) == 8
    assert all(crossed.record(w).burned >= 0.5 for w in (3, 4, 5))
    assert crossed.entry(3, "a").size > 1.5 * crossed.entry(2, "a").size
    assert [crossed.window(w).close - crossed.window(w).open for w in (2, 3)] == [30, 45]
    steps = {int(s["step"]) for s in crossed.nodes["a"].trainer.optimizer.state.values()}
    assert steps == {3 * 5 + 4 * 3}  # window 6 is trained too
    assert all(crossed.entry(w, name).verdict.ok for w in range(6) for name in "ab")


def test_the_model_and_the_standings_carry_over_and_replay_crosses(crossed):
    assert [crossed.record(w).proposed.applied for w in range(6)] == list(range(6))
    assert len(crossed.hashes()) == 1
    result = crossed.replay()
    assert (result.mismatch, result.accounts.windows, result.outdated) == (None, 6, [])
    # Only `hardened` makes audits, so these are from before the change.
    standings = result.verifier.payout.standings.values()
    assert sum(standing.state(AuditState).backed for standing in standings) == 2


def test_replay_needs_the_owners_amendments(crossed, tmp_path):
    folder = shutil.copytree(crossed.path("v", crossed.run.paths.tip).parent, tmp_path / "copy")
    stranger = throwaway_key(0, "a")
    forged = crossed.run.amendments.doc.model_copy(update={"owner": stranger.ss58_address})
    (folder / "amendments.json").write_bytes(sign(forged, stranger).data)
    assert "another owner" in str(replay(folder).mismatch)
    (folder / "amendments.json").unlink()
    assert str(replay(folder).mismatch).startswith("window 3: its record was made under amendment 1")


def test_a_joiner_and_a_restarted_validator_cross_it_too(tmp_path):
    net = Net(tmp_path, "a", agreement=RARE_CHECKPOINTS).finish(0).amend(**EVERYTHING).finish(4)
    net.boot("v", Validator)
    net.add("new")
    net.finish(6)
    assert net.entry(6, "new").verdict.ok
    assert (len(net.hashes()), net.record(6).number, net.replay().mismatch) == (1, 6, None)


def test_a_validator_that_cannot_read_the_amendments_blames_nobody(tmp_path):
    net = Net(tmp_path, "a")
    blind = Failing(
        lambda address, key: address == "folder:owner" and "amend" in key and net.now() in (1, 2, 3)
    )
    net.boot("v", Validator, store={"read": blind})
    net.finish(0).amend(window=3, terms={"k": 512}, phases=EVERYTHING["phases"]).finish(4)
    assert net.record(4).missed == (2, 3)  # in window 1, what it had read in window 0 still held
    assert [net.entry(w, "a").verdict.code for w in (0, 1, 4)] == [Code.OK] * 3


def test_replay_names_the_windows_in_which_a_validator_ignored_an_amendment(tmp_path):
    net = Net(tmp_path, "a").finish(1)
    late = Amendment.restating(net.run.manifest, 1).model_copy(update={"burn": 1.0})
    signed = sign(Amendments(run=net.run.id, owner=net.hotkey(OWNER), changes=(late,)), net.key(OWNER))
    net.store(OWNER).write(net.run.paths.amendments, signed.data)
    net.boot("v", Validator)
    result = net.finish(2).replay()
    assert (result.mismatch, result.outdated, net.record(2).burned) == (None, [1], 1.0)


def test_an_amendment_for_a_mistyped_window_can_be_withdrawn(tmp_path):
    net = Net(tmp_path, "", validator=False).amend(window=9999, terms={"burn": 0.9})
    with pytest.raises(UserError, match="due in window 9999"):
        net.amend(terms={"inner_steps": 4})
    terms = net.amend(window=5, terms={"inner_steps": 4}).run.manifests
    assert [(net.run.at(w).manifest.burn, net.run.at(w).manifest.inner.steps) for w in (4, 9999)] == [
        (0, 5),
        (0, 4),
    ]
    assert [terms.describe(change) for change in terms.effective] == [["inner_steps: 5 -> 4"]]


def test_an_old_copy_of_the_amendments_undoes_nothing(tmp_path):
    net = Net(tmp_path, "", validator=False)
    first = net.amend(terms={"burn": 0.1}).run.amendments.data
    run = net.amend(terms={"burn": 0.2}).run
    net.store(OWNER).write(run.paths.amendments, first)
    assert run.refreshed(net.store("a")).at(2).manifest.burn == 0.2


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"window": 1, "terms": {"burn": 0.1}}, "the earliest is 2"),
        ({}, "changes nothing"),
        ({"terms": {"burn": 1.5}}, "burn is 1.5"),
        ({"terms": {"inner_steps": 1000}}, "too little data"),
        ({"parameters": {"scord": 3}}, "did you mean scored"),
        ({"policy": "kind"}, "choose hardened or paper"),
        ({"phases": {"train_blocks": 300, "propose_blocks": 7, "vote_blocks": 7}}, "too long"),
        ({"terms": {"k": 4096}, "link_mbps": 0.0001}, "expect a faster link"),
    ],
)
def test_an_amendment_that_could_not_work_is_refused(tmp_path, request_, message):
    with pytest.raises(UserError, match=message):
        Net(tmp_path, "", validator=False).amend(**request_)


@pytest.fixture(scope="module")
def manifest():
    return draft().manifest


def terms(manifest, changes):
    doc = Amendments(run=manifest.digest, owner=manifest.doc.owner, changes=tuple(changes))
    return ManifestHistory(manifest, sign(doc, throwaway_key(0, OWNER)))


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(4, 200)), max_size=4))
def test_windows_tile_the_blocks_whatever_is_amended(manifest, changes):
    def change(window, train):
        phases = Phases(**dict(manifest.doc.timing.phases) | {"train_blocks": train})
        return Amendment.restating(manifest.doc, window).model_copy(update={"phases": phases})

    amended = terms(manifest, (change(*each) for each in changes))
    assert amended.at(0) == amended.window(0) and amended.window(0).open == manifest.doc.timing.start_block
    for number in range(15):
        window = amended.window(number)
        assert window.close == amended.window(number + 1).open
        assert amended.at(window.open) == amended.at(window.close - 1) == window


def test_lowering_h_does_not_lower_the_top_of_the_norm(manifest):
    change = Amendment.restating(manifest.doc, 2).model_copy(update={"inner_steps": 1})
    old, new = (terms(manifest, [change]).scale_limits(revision, 5, 100) for revision in (0, 1))
    least, most, new_least, new_most = old.least_norm, old.most_norm, new.least_norm, new.most_norm
    assert new_least < least and math.isclose(new_most, most)
