from functools import partial

import pytest
import torch

import sparseloco
from neurons.common.errors import UserError
from neurons.protocol.lr_schedule import window_rates
from neurons.protocol.manifest import ModelSpec
from neurons.training import model
from neurons.training.devices import DeviceConfig
from neurons.training.factory import ONE_RANK
from tests.nodes.harness import Net, draft
from tests.sparseloco.inputs import bits, tensors


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (ModelSpec(config={"auto_map": {"AutoModel": "someone/code"}}), "could load code"),
        (ModelSpec(config={"text_config": {"attn_implementation": "someone/kernel"}}), "could load code"),
        (ModelSpec(architecture="nonesuch", config={}), "cannot build"),
    ],
)
def test_a_manifest_can_only_describe_a_model(spec, reason):
    with pytest.raises(UserError, match=reason):
        model.build(spec)


def test_a_spec_pins_the_defaults_too():
    assert model.describe(hidden_size=64).config["rms_norm_eps"] == 1e-6


def test_the_evaluator_applies_an_update_in_place_and_leaves_no_trace(tmp_path):
    validator = Net(tmp_path, "").finish(0).nodes["v"]
    evaluator, params, layout = (
        validator.evaluator,
        validator.global_model.params,
        validator.peer_client.layout,
    )
    data = sparseloco.Compressor(layout.shapes, 256).compress(tensors(layout.shapes))
    update, dense = sparseloco.Payload(data, layout), sparseloco.decompress(data, layout.shapes)
    start = {name: param.clone() for name, param in params.items()}

    with pytest.raises(MemoryError), evaluator.with_update(update, 0.3):
        assert all(
            torch.allclose(params[name], start[name] - 0.3 * dense[name], atol=1e-6) for name in params
        )
        raise MemoryError
    assert bits(params) == bits(start)

    def loss(scale):
        with evaluator.with_update(update, scale):
            return sum(evaluator.losses(range(20))) / 20

    assert evaluator.gradient(range(20))(update) == pytest.approx((loss(-1e-3) - loss(1e-3)) / 2e-3, rel=0.02)


def test_the_micro_batch_does_not_change_the_gradient(tmp_path):
    validator = Net(tmp_path, "").nodes["v"]
    network, batch, grads = validator.evaluator.model, validator.evaluator.data.batch(range(7)), []
    for micro_batch in (3, 7):
        model.backward(network, batch, micro_batch)
        grads.append(torch.cat([param.grad.flatten() for param in network.parameters()]))
    assert torch.allclose(*grads, atol=1e-6)


@pytest.mark.parametrize("option", ["checkpointed", "compiled", "error_on_host"])
def test_an_option_that_saves_memory_or_time_changes_no_payload(monkeypatch, option):
    traced, made = [], draft()
    manifest = made.manifest.doc
    # Traced, but run as it is: generating code would take a compiler and half a minute.
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: traced.append(1) or graph)
    )
    batch, payloads, passes = torch.arange(96).view(4, 24), [], []
    for device_config in DeviceConfig(), DeviceConfig(**{option: True}):
        trainer, _ = ONE_RANK.for_miner(manifest, 4, device_config)
        if option == "checkpointed":
            model.blocks(trainer.model)[0].mlp.register_forward_pre_hook(lambda *_: passes.append(1))
        trainer.inner_steps(made.params, [batch], window_rates(manifest, 0))
        payloads.append(trainer.compress(trainer.pseudo_gradient(made.params), manifest.outer.k))
    assert payloads[0] == payloads[1]
    assert (bool(traced), len(passes)) == (option == "compiled", 3 * (option == "checkpointed"))
