"""Each method against an identity that it must satisfy, or against a loop in plain torch."""

import math
from functools import partial

import pytest
import torch

import sparseloco
from neurons.training import model
from neurons.training.devices import CPU
from neurons.training.factory import ONE_RANK
from scripts.experiments import chunks, sparse, training
from scripts.experiments.network import Network
from scripts.experiments.scale import PAPER, SMALL
from scripts.experiments.trial import Trial
from tests.experiments.tiny import TINY
from tests.nodes.harness import draft

DDP = Trial(method="ddp", lr=4e-3, replicas=4)
DILOCO = DDP.but(method="diloco", sync_every=2, beta=0.9, outer_lr=0.6)
SPARSE = DILOCO.but(method="sparseloco", k=128, beta=0.95, outer_lr=1.5)
DEMO = DDP.but(method="demo", k=32, beta=0.999)
RATES = [DDP.lr * TINY.rate(step) for step in range(TINY.steps)]


def variant(**changes):
    return Network(TINY.model_copy(update=changes), CPU)


def tokens(data, replicas):
    return data.take(data.order(TINY, 0)).unflatten(1, (replicas, -1))


def moved(network, data, trial, kind=training.method_of):
    method, batches = kind(network, trial), tokens(data, trial.replicas)
    for first in range(0, TINY.steps, trial.sync_every):
        steps = slice(first, first + trial.sync_every)
        method.round(batches[steps], [trial.lr * TINY.rate(step) for step in range(TINY.steps)][steps])
    return method.model() - network.first(0)


def apart(one, other):
    return float((one - other).norm() / other.norm())


def plain(network):
    """The model and the AdamW of a miner."""
    module = model.build(network.spec)
    model.overwrite(model.parameters(module), network.named(network.first(0)))
    groups = [
        {"params": [p for p in module.parameters() if (p.ndim > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    return module, torch.optim.AdamW(groups, betas=(0.9, 0.95))


def descend(module, optimizer, batch, lr):
    for group in optimizer.param_groups:
        group["lr"] = lr
    model.backward(module, batch, 64)
    torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
    optimizer.step()


def test_diloco_with_one_sgd_step_and_no_momentum_is_ddp(data):
    network = variant(max_grad_norm=1e30)  # replicas clip their own gradients, and DDP the mean
    ddp = DDP.but(inner="sgd", lr=0.1)
    diloco = ddp.but(method="diloco", sync_every=1, outer_lr=1.0, beta=0.0)
    assert apart(moved(network, data, diloco), moved(network, data, ddp)) < 1e-4
    for change in ({"sync_every": 2}, {"beta": 0.5}, {"outer_lr": 0.9}):
        assert apart(moved(network, data, diloco.but(**change)), moved(network, data, ddp)) > 1e-2


def test_ddp_is_adamw_on_the_whole_batch(network, data):
    module, optimizer = plain(network)
    for batch, lr in zip(tokens(data, 1), RATES, strict=True):
        descend(module, optimizer, batch[0], lr)
    expected = network.flat(model.parameters(module)) - network.first(0)
    assert apart(moved(network, data, DDP), expected) < 1e-3


def test_diloco_is_torchs_nesterov_over_adamw_replicas(network, data):
    replicas, batches = [plain(network) for _ in range(DILOCO.replicas)], tokens(data, DILOCO.replicas)
    shared = network.first(0)
    outer = torch.optim.SGD([shared], lr=0.6, momentum=0.9, nesterov=True)
    for first in range(0, TINY.steps, 2):
        for number, (module, optimizer) in enumerate(replicas):
            model.overwrite(model.parameters(module), network.named(shared))
            for step in (first, first + 1):
                descend(module, optimizer, batches[step, number], RATES[step])
        shared.grad = shared - torch.stack([network.flat(model.parameters(m)) for m, _ in replicas]).mean(0)
        outer.step()
    assert apart(moved(network, data, DILOCO), shared - network.first(0)) < 1e-3


def test_local_momentum_takes_dilocos_steps(network, data):
    assert (
        apart(moved(network, data, DILOCO.but(method="local_momentum")), moved(network, data, DILOCO)) < 1e-3
    )


def test_sparseloco_is_the_drop_in_optimizer(network, data):
    module, inner = plain(network)
    optimizer = sparseloco.SparseLoCo(inner, sync_every=2, k=128, outer_lr=1.5)
    for batch, lr in zip(tokens(data, 1), RATES, strict=True):
        descend(module, optimizer, batch[0], lr)
    expected = network.flat(model.parameters(module)) - network.first(0)
    # Rounding may swap two values at the edge of a tile's top k.
    assert apart(moved(network, data, SPARSE.but(replicas=1)), expected) < 0.1
    assert apart(moved(network, data, SPARSE.but(replicas=1, beta=0.0)), expected) > 0.3


def test_replicas_in_turn_and_in_micro_batches_give_the_same(network, data):
    in_turn = variant(together=1, micro_batch=1)
    assert apart(moved(in_turn, data, DILOCO), moved(network, data, DILOCO)) < 1e-3
    demos = [training.method_of(each, DEMO) for each in (in_turn, network)]
    for method in demos:
        method.round(tokens(data, 4)[:1], [1.0])
    assert apart(*(method.state["momentum"] for method in demos)) < 1e-3


def test_demo_that_sends_everything_descends_by_the_sign(network, data):
    batches, start = tokens(data, 4), network.first(0)
    method = training.method_of(network, DEMO.but(k=4096))
    method.round(batches[:1], [0.01])
    mean = network.gradients(start.expand(4, -1), batches[0]).mean(0)
    network.decay(start, 0.01)
    clear = mean.abs() > 1e-6
    torch.testing.assert_close(method.params[clear], (start - 0.01 * mean.sign())[clear])
    assert not method.state["momentum"].any()


def test_demo_keeps_all_but_the_largest_frequencies(network, data):
    batches, method = tokens(data, 4), training.method_of(network, DEMO)
    method.round(batches[:1], [1.0])
    name = "model.layers.0.mlp.up_proj.weight"
    gradient = network.named(network.gradients(network.first(0).expand(4, -1), batches[0]))[name][2]
    spectrum, left = chunks.dct(gradient).flatten(), method.momentum[name][2].flatten()
    torch.testing.assert_close(left, spectrum.scatter(0, spectrum.abs().topk(32).indices, 0.0))


def test_the_dct_is_orthonormal_and_finds_a_cosine():
    noise = torch.randn(3, 64, 64, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(chunks.dct(chunks.dct(noise), inverse=True), noise, atol=1e-4, rtol=0)
    wave = torch.cos(math.pi * (torch.arange(64) + 0.5) * 5 / 64).expand(64, 64)
    assert (chunks.dct(wave).abs() > 1e-3).nonzero().tolist() == [[0, 5]]
    assert float(chunks.dct(wave)[0, 5]) == pytest.approx(float(wave.norm()))


def test_the_ablations_at_the_wires_settings_send_what_the_wire_does(network, data):
    tensor = torch.randn(128, 192, generator=torch.Generator().manual_seed(0))
    payload = sparseloco.Compressor({"w": tensor.shape}, 128).compress({"w": tensor})
    wire = sparseloco.decompress(payload, {"w": tensor.shape})["w"]
    sent, size = chunks.sparsify(tensor, 128, 2, 64)
    assert torch.equal(sent.sign(), wire.sign()) and apart(sent, wire) < 0.05
    assert 0.9 < size / len(payload) < 1
    assert apart(moved(network, data, SPARSE, sparse.Variant), moved(network, data, SPARSE)) < 0.35


def test_more_bits_come_closer():
    values = torch.randn(4096, generator=torch.Generator().manual_seed(0))
    sent = [chunks.quantize(values, bits) for bits in (1, 2, 4, 32)]
    assert [len(each.unique()) for each in sent[:3]] == [2, 4, 16]
    # Lloyd and Max's least errors for a normal variable are 0.363, 0.118 and 0.0095.
    assert [apart(each, values) ** 2 for each in sent] == pytest.approx([0.363, 0.118, 0.0095, 0], rel=0.25)


@pytest.mark.parametrize("changes", [{}, {"side": 16}, {"side": None}, {"random": True}], ids=str)
def test_sending_everything_exactly_is_diloco_without_momentum(network, data, changes):
    dense = moved(network, data, DILOCO.but(beta=0.0, outer_lr=SPARSE.outer_lr))
    assert apart(moved(network, data, SPARSE.but(k=4096, bits=32, **changes)), dense) < 1e-3


def test_random_k_ignores_size_and_differs_between_draws():
    tensor, random = torch.arange(1.0, 4097).view(64, 64), torch.Generator().manual_seed(0)
    first, second = (chunks.sparsify(tensor, 128, 32, 64, random)[0] for _ in range(2))
    assert int((first != 0).sum()) == 128 and 1500 < first[first != 0].mean() < 2600
    assert int((first * second != 0).sum()) < 20


def test_a_late_step_is_missing_from_the_next_window_only(network, data):
    batches, start = tokens(data, 4), network.first(0)
    prompt, late = (training.method_of(network, SPARSE.but(late=kind)) for kind in (None, "plain"))
    for method in (prompt, late):
        method.round(batches[:2], RATES[:2])
    assert torch.equal(late.start(0), start) and not torch.equal(prompt.params, start)
    torch.testing.assert_close(late.model(), prompt.params)
    late.round(batches[2:4], RATES[2:4])
    torch.testing.assert_close(late.start(0), prompt.params)


@pytest.mark.parametrize("kind, k", [("payload", 128), ("delta", 4096)])
def test_a_lone_replica_that_starts_ahead_makes_up_for_the_delay(network, data, kind, k):
    alone = SPARSE.but(replicas=1, k=k, outer_lr=1.0)
    prompt = moved(network, data, alone)
    corrected = apart(moved(network, data, alone.but(late=kind, ahead=1.0)), prompt)
    assert corrected < 0.5 * apart(moved(network, data, alone.but(late="plain")), prompt)


def test_the_mean_of_local_momenta_is_the_global_one(network, data, tmp_path):
    series = training.train(network, data, DILOCO.but(method="local_momentum"), tmp_path / "none").series
    assert series["cosine_of_mean"] == [1.0] * 3 and all(0.2 < value < 0.9 for value in series["cosine"])


@pytest.mark.parametrize(
    "trial",
    [DDP, DEMO, DILOCO, DILOCO.but(method="local_momentum"), SPARSE, SPARSE.but(random=True)]
    + [SPARSE.but(late=kind, ahead=0.5) for kind in ("payload", "delta")],
    ids=lambda trial: trial.key,
)
def test_a_trial_that_was_stopped_goes_on_to_the_same_result(network, data, tmp_path, trial):
    class Stopping:
        takes, held_out, order = 0, data.held_out, staticmethod(data.order)

        def take(self, numbers):
            self.takes += 1
            if self.takes == 3:
                raise KeyboardInterrupt
            return data.take(numbers)

    whole = training.train(network, data, trial, tmp_path / "none")
    with pytest.raises(KeyboardInterrupt):
        training.train(network, Stopping(), trial, tmp_path / "state", save_every_s=0)
    rest = Stopping()
    rest.takes = 3
    resumed = training.train(network, rest, trial, tmp_path / "state")
    assert resumed.model_dump(exclude={"seconds"}) == whole.model_dump(exclude={"seconds"})
    assert rest.takes - 3 == whole.messages - 2


@pytest.mark.parametrize("trial", [DILOCO, SPARSE], ids=["diloco", "sparseloco"])
def test_a_trial_that_diverges_loses(network, data, tmp_path, trial):
    outcome = training.train(network, data, trial.but(lr=1e30), tmp_path / "none")
    assert type(outcome).model_validate_json(outcome.model_dump_json()).tuning_loss == math.inf


def test_bytes_are_counted_for_one_replica(network, data, tmp_path):
    dense = 4 * sum(network.sizes)
    ddp, diloco, coded = (training.train(network, data, t, tmp_path / "none") for t in (DDP, DILOCO, SPARSE))
    assert (ddp.sent, diloco.sent) == (6 * dense, 3 * dense)
    assert 3 * dense / 130 < coded.sent < 3 * dense / 90
    assert coded.series["index_bits"] == pytest.approx([6.6] * 3, abs=0.2)


def test_the_large_scale_is_the_papers():
    shapes = model.shapes(model.parameters(model.build(model.describe(**PAPER.sizes), "meta"))).values()
    assert sum(map(math.prod, shapes)) == 512_398_848 and PAPER.tokens == 10_255_073_280
    assert all(side % 64 == 0 for shape in shapes for side in shape)


def test_the_schedule_peaks_after_warm_up_and_ends_at_a_tenth():
    rates = [SMALL.rate(step) for step in range(SMALL.steps)]
    assert rates.index(max(rates)) == SMALL.warmup_steps - 1 and rates[-1] == pytest.approx(0.1, abs=1e-4)


def broken(graph, inputs):
    raise OSError("no compiler")


@pytest.mark.parametrize("backend", ["eager", broken])
def test_a_traced_gradient_follows_its_inputs_and_needs_no_compiler(
    network, data, monkeypatch, capsys, backend
):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    compiled = variant(compiled=True)
    for seed, batch in enumerate(tokens(data, 4)[:2]):
        params = network.first(seed).repeat(4, 1)
        assert apart(compiled.gradients(params, batch), network.gradients(params, batch)) < 1e-6
    assert capsys.readouterr().err.count("trials will be slower") == (backend is broken)


def test_muon_in_a_trial_is_the_miners_muon(network, data):
    manifest = draft().manifest.doc
    inner = manifest.inner.model_copy(update={"optimizer": "muon", "momentum": 0.8})
    trainer, _ = ONE_RANK.for_miner(
        manifest.model_copy(update={"model": network.spec, "inner": inner}), 64, CPU
    )
    trainer.inner_steps(network.named(network.first(0)), [batch[0] for batch in tokens(data, 1)], RATES)
    expected = network.flat(trainer.params) - network.first(0)
    assert apart(moved(network, data, DDP.but(inner="muon", inner_momentum=0.8)), expected) < 1e-2
    assert apart(moved(network, data, DDP.but(inner="muon")), expected) > 3e-2


def test_outer_momentum_and_uneven_work_reduce_to_the_plain_step(network, data):
    plain_step = moved(network, data, SPARSE)
    assert apart(moved(network, data, SPARSE, sparse.OuterMomentum), plain_step) < 1e-2
    assert apart(moved(network, data, SPARSE.but(momentum=0.5)), plain_step) > 0.1

    method = training.method_of(variant(together=2), SPARSE.but(uneven="weighted"))
    batch = tokens(data, 4)[0]
    parts = [method.batches(batch, members) for members in (range(2), range(2, 4))]
    assert [part.shape[:2] for part in parts] == [(2, 1), (2, 3)]
    assert torch.equal(torch.cat([part.flatten(0, 1) for part in parts]), batch.flatten(0, 1))
