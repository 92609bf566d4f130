import shutil

import numpy as np
import pytest

from gauntlet.evidence import Code, Verdict
from gauntlet.policies.paper import PaperV1
from neurons.checkpoint import checkpoint_files
from neurons.replay.recompute.options import TOLERANCE
from neurons.validator import Validator
from tests.nodes.harness import Net
from tests.replay.conftest import V4
from tests.replay.tools import LAST, Run, changed, shares

ALL = [[0, LAST]]


def test_honest_records_hold_on_another_thread_count_and_micro_batch(v2, replay, threads):
    assert v2.record(2).evidence.measurement.no_shows == (v2.hotkey("c"),)
    found = replay.json(v2.buckets, "--recompute", "--micro-batch", 3, "--device", "cpu")["recompute"]
    assert (found["recomputed_windows"], found["gone_windows"], found["tolerance"]) == (ALL, [], TOLERANCE)
    assert found["cut_short_windows"] == found["other_norm_windows"] == []
    assert found["largest_difference"] < TOLERANCE / 5
    threads(2)
    assert replay.json(v2.buckets, "--recompute", "--from-window", LAST)["matches"]


def test_they_hold_across_an_amendment_and_with_a_second_measurement(amended, replay):
    assert amended.record(0).evidence.others
    assert replay.json(Run(amended).folder, "--recompute")["recompute"]["recomputed_windows"] == ALL


def nudged(values):
    return tuple(np.float32([values[0] - 1e-3, *values[1:]]).tolist())


def in_measurement(change):
    return lambda r: changed(r, evidence=changed(r.evidence, measurement=change(r.evidence.measurement)))


def in_score(change):
    return in_measurement(lambda p: changed(p, scores=(change(p.scores[0]), *p.scores[1:])))


def in_trace(change):
    return in_score(lambda s: changed(s, trace=change(s.trace)))


def in_entry(change):
    def lie(record):
        victim = record.evidence.measurement.scores[0].hotkey
        entries = tuple(change(e) if e.hotkey == victim else e for e in record.evidence.entries)
        return changed(record, evidence=changed(record.evidence, entries=entries))

    return lie


def off(name):
    return lambda model: changed(model, **{name: nudged(getattr(model, name))})


def steeper(record):
    entries = tuple(changed(e, slope=e.slope and e.slope * 1.01) for e in record.evidence.entries)
    return changed(record, evidence=changed(record.evidence, entries=entries))


def unserved(record, hotkey):
    evidence, verdict = record.evidence, Verdict(code=Code.UNSERVED)
    entries = tuple(changed(e, verdict=verdict) if e.hotkey == hotkey else e for e in evidence.entries)
    scores = tuple(score for score in evidence.measurement.scores if score.hotkey != hotkey)
    measurement = changed(
        evidence.measurement, scores=scores, no_shows=(*evidence.measurement.no_shows, hotkey)
    )
    return changed(record, evidence=changed(evidence, entries=entries, measurement=measurement))


ABOUT_A_MINER = {
    "the assigned loss after": in_score(off("assigned_after")),
    "the assigned loss before": in_score(off("assigned_before")),
    "the random-sample loss after": in_score(off("random_after")),
    "the norm of": in_score(lambda s: changed(s, norm=s.norm * 1.01)),
    "traced assigned loss before": in_trace(off("assigned_before")),
    "traced assigned loss after": in_trace(off("assigned_after")),
    "traced random-sample loss": in_trace(off("random_after")),
    "slope by part": in_trace(off("parts")),
    "earlier loss before": in_trace(lambda t: changed(t, earlier=off("before")(t.earlier))),
    "earlier loss after": in_trace(lambda t: changed(t, earlier=off("after")(t.earlier))),
    "the earlier data": in_trace(lambda t: changed(t, earlier=None)),
    "not what its header says": in_entry(lambda e: changed(e, slices=2)),
}
ABOUT_THE_WINDOW = {
    "the loss on the random sample": in_measurement(off("random_before")),
    "traced loss on the random": in_measurement(
        lambda p: changed(p, tracing=off("random_before")(p.tracing))
    ),
    "common norm": in_measurement(lambda p: changed(p, norm=p.norm * 2)),
    "lacks what its policy demands": in_measurement(lambda p: changed(p, step=p.step / 2)),
    "screen slope": steeper,
    "held-out loss": lambda r: changed(r, loss=r.loss - 1e-3),
    "data seed": lambda r: changed(r, data_seed="0" * 64),
    "not the one that the steps give": lambda r: changed(r, proposed=changed(r.proposed, model="0" * 64)),
}


@pytest.mark.parametrize("words", ABOUT_A_MINER | ABOUT_THE_WINDOW)
def test_a_signed_lie_passes_a_replay_but_not_a_recompute(v2, copy, replay, words):
    run = copy(v2)
    run.forge(LAST, (ABOUT_A_MINER | ABOUT_THE_WINDOW)[words])
    assert replay.json(run.folder)["matches"]
    result = replay.json(run.folder, "--recompute", "--from-window", LAST, code=1)
    mismatch = result["mismatch"]
    assert (result["matches"], result["windows"], mismatch["window"]) == (False, LAST, LAST)
    assert words in mismatch["message"]
    if words in ABOUT_A_MINER:
        victim = v2.record(LAST).evidence.measurement.scores[0].hotkey
        assert mismatch["miner"] == victim
        assert victim in mismatch["message"]


def test_a_false_second_measurement_is_caught(amended, copy, replay):
    run = copy(amended)
    others = (off("random_before")(amended.record(1).evidence.others[0]),)
    run.forge(1, lambda r: changed(r, evidence=changed(r.evidence, others=others)))
    assert "Mismatch: window 1: the loss on the random" in replay(run.folder, "--recompute", code=1)


def test_a_wider_tolerance_lets_a_small_difference_pass(v2, copy, replay):
    run = copy(v2)
    run.forge(LAST, ABOUT_THE_WINDOW["held-out loss"])
    found = replay.json(run.folder, "--recompute", "--from-window", LAST, "--tolerance", 0.01)["recompute"]
    assert found["largest_difference"] == pytest.approx(1e-3 / v2.record(LAST).loss, rel=0.01)


class Biased(Validator):
    def loss_scores(self, submissions, *args):
        evidence = super().loss_scores(submissions, *args)
        if submissions.window.number != 1:
            return evidence
        scores = tuple(changed(s, assigned_after=s.assigned_before) for s in evidence.measurement.scores)
        return changed(evidence, measurement=changed(evidence.measurement, scores=scores))


def test_of_two_real_validators_the_one_that_lies_is_caught(tmp_path, replay):
    net = Net(tmp_path, miners="ab", policy=V4)
    net.add("w", Biased, stake=10)
    result = replay.json(net.finish(1).buckets, "--recompute", code=1)
    assert (result["validator"], result["mismatch"]["window"]) == (net.hotkey("w"), 1)
    assert [(other["matches"], other["recompute"]["windows"]) for other in result["others"]] == [(True, 2)]


def test_a_no_show_whose_update_is_on_the_mirror_is_caught(v2, copy, replay):
    run = copy(v2)
    window, hotkey = next(
        (w, s.hotkey)
        for w in range(LAST + 1)
        for s in v2.record(w).evidence.measurement.scores
        if s.hotkey not in [part.hotkey for part in v2.record(w).proposed.updates]
    )
    run.forge(window, lambda record: unserved(record, hotkey))
    mismatch = replay.json(run.folder, "--recompute", "--from-window", window, code=1)["mismatch"]
    assert (mismatch["window"], mismatch["miner"]) == (window, hotkey)
    assert "own mirror" in mismatch["message"]


def test_a_validator_that_ran_out_of_time_is_named_but_not_accused(v2, copy, replay):
    run = copy(v2)
    run.forge(LAST, in_measurement(lambda p: changed(p, scores=p.scores[:1])))
    found = replay.json(run.folder, "--recompute", "--from-window", LAST)["recompute"]
    assert found["cut_short_windows"] == [[LAST, LAST]]


def test_the_norm_of_another_mirrored_update_is_named_but_not_accused(v2, copy, replay):
    run, measurement = copy(v2), v2.record(LAST).evidence.measurement
    norm = next(score.norm for score in measurement.scores if score.norm != measurement.norm)
    run.forge(LAST, in_measurement(lambda p: changed(p, norm=norm)))
    found = replay.json(run.folder, "--recompute", "--from-window", LAST, "--tolerance", 0.1)["recompute"]
    assert found["other_norm_windows"] == [[LAST, LAST]]


@pytest.mark.parametrize(("first", "loaded"), [(0, 0), (LAST, 3)])
def test_one_checkpoint_is_loaded_and_it_is_the_nearest(v2, replay, monkeypatch, first, loaded):
    models = []

    def load(source, paths, model, *args, real=checkpoint_files.load):
        models.append(model)
        real(source, paths, model, *args)

    monkeypatch.setattr(checkpoint_files, "load", load)
    found = replay.json(v2.buckets, "--recompute", "--from-window", first)["recompute"]
    assert (found["recomputed_windows"], models) == ([[first, LAST]], [v2.record(loaded).proposed.model])


def test_windows_whose_data_is_gone_are_named(v2, copy, replay):
    run = copy(v2)
    shutil.rmtree(run.mirror(1, "a").parent)
    result = replay.json(run.folder, "--recompute")
    assert (result["matches"], result["recompute"]["gone_windows"]) == (True, [[1, 2]])
    assert result["recompute"]["recomputed_windows"] == [[0, 0], [3, LAST]]
    printed = replay(run.folder, "--recompute", "--to-window", 2)
    assert "gone: windows 1-2" in printed
    assert "--archive" in printed


def test_nothing_recomputed_is_no_success_and_no_mismatch(v2, copy, replay):
    run = copy(v2)
    shutil.rmtree(run.folder / "mirror")
    result = replay.json(run.folder, "--recompute", code=2)
    assert (result["matches"], result["recompute"]["gone_windows"]) == (True, ALL)


def test_the_owners_data_can_lie_elsewhere(v2, copy, replay, tmp_path):
    run = copy(v2)
    elsewhere = shutil.move(run.buckets / "owner", tmp_path / "elsewhere")
    options = run.folder, "--recompute", "--to-window", 0
    assert "--data-from" in replay(*options, code=2)
    assert replay.json(*options, "--data-from", elsewhere)["recompute"]["windows"] == 1
    assert "holds nothing of run" in replay(*options, "--data-from", run.folder / "records", code=2)


def test_a_local_networks_state_folder_finds_the_buckets_and_is_not_measured_twice(
    v2, copy, replay, tmp_path
):
    run = copy(v2)
    state = tmp_path / "state" / "v" / "runs" / run.folder.name
    shutil.copytree(run.folder, state, ignore=shutil.ignore_patterns("mirror", "checkpoints", "steps"))
    assert replay.json(state, "--recompute", "--to-window", 1)["recompute"]["windows"] == 2
    result = replay.json(tmp_path, "--recompute", "--to-window", 0)
    assert (result["folder"], result["recompute"]["windows"]) == (str(run.folder), 1)
    assert [(other["matches"], other["recompute"]) for other in result["others"]] == [(True, None)]


def test_another_measurement_pays_what_a_validator_that_took_it_would(tmp_path, replay):
    """The second policy's measurement does not steer a run, so the two runs train alike."""
    other = PaperV1(step=2.0, sample=12)
    nets = [Net(tmp_path / str(i), validator=False, policy=V4) for i in range(2)]
    for net, also in zip(nets, (None, other), strict=True):
        net.add("v", Validator, stake=100, second_policy=also)
        net.finish(2)
    options = "--set", "step=2", "--set", "sample=12", "--policy", "paper"
    assert "--recompute" in replay(nets[0].buckets, *options, code=2)
    measured, recorded = (
        replay.json(nets[0].buckets, *options, "--recompute"),
        replay.json(nets[1].buckets, *options),
    )
    assert shares(measured) == pytest.approx(shares(recorded), abs=1e-4)
    assert shares(measured) != pytest.approx(shares(replay.json(nets[0].buckets, *options[4:])), abs=1e-4)


def test_traces_can_be_measured_for_a_run_that_took_none(amended, copy, replay):
    run = copy(amended)
    shutil.rmtree(run.mirror(LAST, "a").parent)
    assert "Add --recompute" in replay(run.folder, "--policy", "hardened@3", code=2)
    result = replay.json(run.folder, "--policy", "hardened@3", "--recompute", "--from-window", 1)
    assert result["summed_windows"] == [[1, LAST - 1]]
    assert result["variants"][0]["unmeasured_windows"] == [[0, 0], [LAST, LAST]]


def test_a_sample_larger_than_the_data_is_refused(v2, replay):
    assert "too little data" in replay(v2.buckets, "--recompute", "--set", "sample=4096", code=2)


def test_a_no_show_that_the_winning_step_brought_to_the_mirror_is_no_lie(v2, copy, replay):
    """As when another validator was served, and its step won."""
    run, hotkey = copy(v2), v2.record(LAST).proposed.updates[0].hotkey

    def unseen(record):
        record = unserved(record, hotkey)
        entries = tuple(changed(e, slope=None) for e in record.evidence.entries)
        evidence, proposed = changed(record.evidence, entries=entries), changed(record.proposed, updates=())
        return changed(record, evidence=evidence, proposed=proposed)

    run.forge(LAST, unseen)
    found = replay.json(run.folder, "--recompute", "--from-window", LAST)["recompute"]
    assert (found["windows"], found["other_norm_windows"]) == (1, [])
