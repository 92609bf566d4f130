"""The final phase: every node, and an audit, takes a window's data from the steps behind its model."""

import shutil

import numpy as np
import pytest
from loguru import logger
from pydantic import ValidationError

from neurons.chain import ChainError
from neurons.cli.status import show
from neurons.cli.terminal import Terminal
from neurons.corpus import shards
from neurons.owner.artifacts import RunArtifacts
from neurons.protocol.assignment import Assignment
from neurons.protocol.manifest import FinalDataSpec, Manifest
from neurons.report import write
from neurons.runtime.status import read_status
from neurons.training.dataset import Dataset
from neurons.validator import Validator
from simulation import toy
from tests.nodes.harness import Failing, ToyNet
from tests.replay.tools import Command, Run, changed
from tests.report.test_report import embedded

FROM_STEP = 3
HALF = toy.VOCABULARY // 2  # the first data has only the tokens below it, and the final data the rest


class Switching(ToyNet):
    """`read` holds, for each node and window, whether the batches that it read were of the final data.

    It leaves out those of audits, which are of earlier windows.
    """

    def __init__(self, *args, **options):
        self.read = {}
        super().__init__(*args, **options)

    @staticmethod
    def draft(voters=None):
        first = ToyNet.draft(voters=voters)
        tokens = HALF + np.random.default_rng(1).integers(HALF, size=(toy.SEQUENCES - 7, toy.LENGTH))
        training, held_out, files = shards.split(tokens, held_out=4, seed=0)
        final = FinalDataSpec(from_step=FROM_STEP, shards=training, held_out=held_out)
        both = ToyNet.draft(voters=voters, data=changed(first.manifest.doc.data, final=final))
        return RunArtifacts(both.manifest, b"", first.shards | files, first.params)

    def boot(self, name, *args, **options):
        node = super().boot(name, *args, **options)
        data = node.evaluator.data if isinstance(node, Validator) else node.data
        if isinstance(node, Validator):
            node.auditor.data = Dataset.of(node.run, node.store)
        batch, batches = data.batch, data.batches

        def noted(tokens):
            window = node.window if isinstance(node, Validator) else node.training_window
            seen = self.read.setdefault(window.number, {}).setdefault(name, set())
            seen.update((tokens >= HALF).unique().tolist())
            return tokens

        data.batch = lambda sequences: noted(batch(sequences))
        data.batches = lambda groups: map(noted, batches(groups))
        return node

    def final(self, window):
        """All who read data in this window must agree."""
        assert "v" in self.read[window] and len(self.read[window]) > 1
        (answer,) = set().union(*self.read[window].values())
        return answer


@pytest.fixture
def audit(capsys, monkeypatch):
    return Command(capsys, monkeypatch)


def test_it_starts_by_applied_steps_through_a_lost_vote_restarts_and_a_latecomer(tmp_path, audit):
    net = Switching(tmp_path, "ab")
    net.boot("v", Validator, chain={"commit": Failing(lambda *_: net.now() == 1, error=ChainError)})
    net.finish(3)
    net.boot("v", Validator)
    net.boot("a")
    net.add("late")
    net.finish(7)
    assert [net.record(window).proposed.applied for window in range(8)] == [0, 1, 1, 2, 3, 4, 5, 6]
    assert [net.final(window) for window in range(8)] == [False] * 4 + [True] * 4
    assert net.read[5].keys() == {"v", "a", "b", "late"}
    assert len(net.hashes()) == 1
    assert audit.json(net.buckets, "--recompute")["recompute"]["recomputed_windows"] == [[0, 7]]


def test_a_window_without_updates_does_not_bring_it_nearer(tmp_path):
    net = Switching(tmp_path, "")
    net.finish(2).add("a")
    net.finish(8)
    first = next(window for window in range(9) if net.gathered(window))
    assert [net.final(window) for window in range(first, first + 5)] == [False] * 3 + [True] * 2


def test_going_back_over_the_step_that_began_it_returns_to_the_first_data(tmp_path, audit):
    net = Switching(tmp_path, "ab").finish(2).go_back(0).finish(8)
    assert [net.record(window).proposed.applied for window in (3, 5, 8)] == [3, 0, 3]
    assert [net.final(window) for window in range(9)] == [False] * 3 + [True] * 2 + [False] * 3 + [True]
    assert audit.json(net.buckets, "--recompute")["recompute"]["recomputed_windows"] == [[0, 8]]


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    return Switching(tmp_path_factory.mktemp("calm"), "ab").finish(5)


def test_an_audit_takes_the_data_of_its_own_window_across_the_switch(calm):
    results = [result for window in range(6) for result in calm.record(window).evidence.audits.results]
    assert [(result.window, result.outcome) for result in results] == [
        (window, "passed") for window in range(5) for _ in "ab"
    ]


def test_status_says_so(calm):
    training = read_status(calm.run, calm.chain.connect(calm.hotkey("a")), calm.store("a"))["training"]
    assert (training["final_data_from"], training["on_final_data"]) == (FROM_STEP, True)


def test_status_names_the_step_that_its_loss_is_of(calm, capsys):
    status = read_status(calm.run, calm.chain.connect(calm.hotkey("a")), calm.store("a"))
    record = calm.record(status["recorded_window"])
    assert status["loss_step"] == record.proposed.applied == status["step"] - 1
    show(Terminal(), status, None)
    assert f"held-out loss {record.loss:.3f} at step {record.proposed.applied}\n" in capsys.readouterr().out


def test_the_report_says_so(calm, tmp_path):
    assert embedded(write(str(calm.buckets), tmp_path / "report.html"))["run"]["final_from"] == FROM_STEP


def test_records_keep_to_the_first_held_out_data_and_the_final_loss_is_reported(tmp_path):
    net, said = Switching(tmp_path, "a"), []
    sink = logger.add(lambda line: said.append(line.record["extra"].get("figures", {})))
    net.run_until(net.window(4).propose)
    evaluator = net.nodes["v"].evaluator
    first, final = evaluator.held_out_loss(), evaluator.held_out_loss(final=True)
    net.finish(4)
    logger.remove(sink)
    reported = [figures["final_held_out_loss"] for figures in said if "final_held_out_loss" in figures]
    assert net.record(4).loss == first != final
    assert reported[1:] == [final]


def test_a_validator_that_cannot_read_it_blames_nobody(tmp_path):
    net = Switching(tmp_path, "a")
    (shard,) = net.run.manifest.data.final.shards
    outage = Failing(lambda address, key: shard.digest in key and net.now() == 3)
    net.boot("v", Validator, store={"read": outage})
    net.finish(4)
    assert outage.fired
    assert (net.record(4).missed, net.entry(4, "a").verdict.ok) == ((3,), True)


def test_a_replay_catches_a_record_that_claims_the_other_data(calm, tmp_path, audit):
    run = Run(calm, shutil.copytree(calm.buckets, tmp_path / "buckets"))
    run.forge(5, lambda record: changed(record, proposed=changed(record.proposed, applied=2)))
    assert "the data of step 2, but follows 5" in " ".join(audit(run.folder, "--recompute", code=1).split())


def test_its_slices_and_control_sample_are_apart():
    manifest = Switching.draft().manifest.doc
    assignment, data = Assignment(manifest, "seed", FROM_STEP), manifest.data
    drawn = [s for uid in range(data.uids) for s in assignment.sequences(uid, 1)]
    drawn += assignment.random_sample("seal")
    assert len(set(drawn)) == len(drawn)
    assert data.sequences <= min(drawn) < max(drawn) < data.sequences + data.final.sequences


def test_a_manifest_must_reach_it_and_have_enough_of_it():
    manifest = Switching.draft().manifest.doc
    final = manifest.data.final
    for change, message in [
        ({"from_step": manifest.outer.steps}, "when the run has ended"),
        ({"shards": (final.held_out,)}, "the final data has 4 sequences"),
    ]:
        with pytest.raises(ValidationError, match=message):
            Manifest(**dict(manifest) | {"data": changed(manifest.data, final=changed(final, **change))})
