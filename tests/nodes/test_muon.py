"""Muon as the inner optimizer."""

import math
from functools import cache
from typing import get_args

import pytest
import torch
from torch import nn

from neurons.common.errors import FormatError
from neurons.protocol.lr_schedule import window_rates
from neurons.protocol.manifest import OPTIMIZER_TITLES, OptimizerName
from neurons.training import model, saved_state, throughput
from neurons.training.devices import CPU
from neurons.training.memory_estimate import MemoryEstimate
from neurons.training.muon import Muon, hidden_matrices, orthogonalized
from neurons.training.optimizers import OPTIMIZERS
from neurons.training.rounded_state import StateCodec
from neurons.training.trainer import Trainer
from sparseloco.sharded import Shards
from tests.nodes.harness import TINY, Net, draft
from tests.nodes.test_resume import mining, write_old_state

MUON = TINY.inner.model_copy(update={"optimizer": "muon"})
SIZES = {**TINY.sizes, "vocab_size": 300}
EXPERTS = {**SIZES, "num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2}
ATTENTION = {"q_proj.weight", "k_proj.weight", "v_proj.weight", "o_proj.weight"}
MLP = {"gate_proj.weight", "up_proj.weight", "down_proj.weight"}
STACKS = {"experts.gate_up_proj", "experts.down_proj"}
TOKENS = torch.arange(4 * 24).view(4, 24)


@cache
def manifest(inner=MUON):
    return draft(inner=inner).manifest.doc


def trained(inner=MUON, spec=None):
    spec = spec or manifest().model
    trainer, start = Trainer(model.build(spec), manifest(inner), micro_batch=4), model.seeded(spec, 0)
    return trainer, start, trainer.inner_steps(start, [TOKENS] * 4, window_rates(manifest(inner), 1))


@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_it_steps_as_torch_does_within_the_rounding_of_bf16(shape):
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(shape, generator=generator)
    ours, theirs = nn.Parameter(start.clone()), nn.Parameter(start.clone())
    optimizers = [
        Muon({"w": ours}, 0.9, 0.1, CPU, Shards({"w": shape}, "alone")),
        torch.optim.Muon([theirs], momentum=0.9, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(4):
        ours.grad = theirs.grad = torch.randn(shape, generator=generator)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.1
            optimizer.step()
    assert (ours - theirs).norm() < 0.02 * (theirs - start).norm()


def test_each_expert_is_a_matrix_of_its_own_and_an_idle_one_stays():
    stack = torch.randn(3, 20, 8, generator=torch.Generator().manual_seed(0))
    stack *= torch.tensor([1e-3, 50.0, 0.0]).view(3, 1, 1)
    together = orthogonalized(stack, CPU)
    assert torch.allclose(together, torch.stack([orthogonalized(each, CPU) for each in stack]), atol=1e-5)
    assert together.square().mean(dim=(1, 2)).sqrt().tolist() == pytest.approx([0.2, 0.2, 0], rel=0.25)


@pytest.mark.parametrize(
    ("architecture", "sizes", "hidden"),
    [
        ("llama", SIZES, ATTENTION | MLP),
        ("llama", SIZES | {"tie_word_embeddings": True}, ATTENTION | MLP),
        (
            "gpt2",
            {"n_embd": 32, "n_layer": 1, "n_head": 2},
            {"c_attn.weight", "c_proj.weight", "c_fc.weight"},
        ),
        ("mixtral", EXPERTS, ATTENTION | STACKS),
        ("gpt_oss", EXPERTS, ATTENTION | STACKS),  # its experts' biases have two dimensions
        ("cohere", SIZES | {"use_qk_norm": True}, ATTENTION | MLP),  # as have these norms
        ("mamba", {"hidden_size": 32}, {f"{name}_proj.weight" for name in ("in", "x", "dt", "out")}),
    ],
)
def test_it_takes_the_hidden_matrices_alone(architecture, sizes, hidden):
    names = hidden_matrices(model.build(model.describe(architecture, **sizes), "meta"))
    assert {".".join(name.split(".")[-2:]) for name in names} == hidden


def test_a_mixture_of_experts_learns_and_every_tensor_moves():
    trainer, start, losses = trained(spec=model.describe("mixtral", **EXPERTS, tie_word_embeddings=True))
    assert losses[-1] < losses[0] - 0.5
    assert not any(torch.equal(start[name], param) for name, param in trainer.params.items())


def test_only_the_hidden_matrices_step_otherwise_than_under_adamw():
    start, after = model.seeded(manifest().model, 0), []
    for inner in MUON, TINY.inner:
        trainer = Trainer(model.build(manifest().model), manifest(inner), micro_batch=4)
        trainer.inner_steps(start, [TOKENS], window_rates(manifest(inner), 1))
        after.append(trainer.params)
    differing = {name for name in start if not torch.equal(after[0][name], after[1][name])}
    assert differing == hidden_matrices(trainer.model).keys()


@pytest.mark.parametrize("name", sorted({*OPTIMIZERS, *get_args(OptimizerName)}))
def test_every_inner_optimizer_learns_and_keeps_the_state_that_it_declares(name):
    assert name in get_args(OptimizerName) and name in OPTIMIZER_TITLES
    trainer, _, losses = trained(TINY.inner.model_copy(update={"optimizer": name}))
    assert losses[-1] < losses[0]
    assert model.shapes(trainer.state()) == trainer.state_shapes()


def test_the_estimates_count_the_state_that_it_keeps():
    muon, adamw = (MemoryEstimate.of(manifest().model, 64, 2, name) for name in ("muon", "adamw"))
    trainer, _, _ = trained()
    assert muon.state_bytes == sum(tensor.nbytes for tensor in trainer.state().values() if tensor.ndim)
    saved = adamw.state_bytes - muon.state_bytes
    assert adamw.device_bytes(True, 4096) - muon.device_bytes(True, 4096) == saved > 0
    saved_on_disk = adamw.rounded_bytes - muon.rounded_bytes
    assert adamw.disk_bytes(True, 8, 10, 4) - muon.disk_bytes(True, 8, 10, 4) == 4 * saved_on_disk > 0
    assert muon.device_bytes(True, 0) == adamw.device_bytes(True, 0) - saved + muon.optimizer_scratch_bytes
    assert muon.device_bytes(False, 0) == adamw.device_bytes(False, 0)
    assert throughput.of_optimizer(trainer.model, "adamw", CPU) == 0
    assert throughput.of_optimizer(trainer.model, "muon", CPU) > 0


@pytest.mark.parametrize(("writer", "reader"), [(MUON, TINY.inner), (TINY.inner, MUON)])
def test_the_state_of_another_optimizer_is_refused_and_changes_nothing(tmp_path, writer, reader):
    theirs, ours = trained(writer)[0], trained(reader)[0]
    before = {name: tensor.clone() for name, tensor in ours.state().items()}
    write_old_state(tmp_path / "state", "ab" * 32, "miner", theirs.state())
    with pytest.raises(FormatError, match="does not fit"):
        saved_state.load(tmp_path / "state", "ab" * 32, "miner", ours)
    with pytest.raises(ValueError, match="not whole"):
        ours.restore(theirs.state())
    (part,) = StateCodec(theirs).round()
    with pytest.raises(FormatError, match="part 0 of the state has"):
        list(StateCodec(ours).load(lambda number: part))
    assert all(torch.equal(before[name], tensor) for name, tensor in ours.state().items())


def test_a_restart_changes_no_later_payload(tmp_path):
    calm, net = Net(tmp_path / "calm", "a", inner=MUON).finish(2), Net(tmp_path / "net", "a", inner=MUON)
    miner = mining(net, tmp_path)
    net.run_until(net.window(1).propose)
    miner.close()
    mining(net, tmp_path)
    assert net.finish(2).record(2) == calm.record(2)
    assert net.gathered(2) == ["a"]


def test_a_momentum_that_is_not_finite_costs_one_window(tmp_path):
    net = Net(tmp_path, "a", inner=MUON)
    net.run_until(net.window(0).commit)
    net.nodes["a"].trainer.state()["momentum/model.layers.0.mlp.up_proj.weight"].fill_(math.nan)
    net.finish(2)
    assert [net.entry(window, "a").verdict.code for window in range(3)] == ["ok", "missed", "ok"]
