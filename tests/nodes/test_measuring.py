"""The kernels and the precision with which a validator measures."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from neurons.training import model
from neurons.training.devices import CPU, DeviceConfig, forbid_tf32
from neurons.training.evaluator import LossEvaluator
from neurons.training.memory_estimate import MemoryEstimate
from neurons.training.parallelize import build_parallel

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
TOKENS = torch.randint(64, (3, 17), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def attention(monkeypatch):
    """Of each call that reaches torch: the heads of queries, keys and values, and whether it is to share."""
    calls, real = [], F.scaled_dot_product_attention

    def spy(query, key, value, **options):
        calls.append((query.shape[1], key.shape[1], value.shape[1], options.get("enable_gqa", False)))
        return real(query, key, value, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    return calls


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [("llama", {}), ("qwen3", {"num_key_value_heads": 1}), ("mistral", {"sliding_window": 4})],
)
@pytest.mark.parametrize(
    "device_config", [CPU, DeviceConfig(checkpointed=True)], ids=["plain", "checkpointed"]
)
def test_in_fp32_keys_and_values_are_repeated_and_the_results_are_the_same(
    attention, architecture, changes, device_config
):
    network = build_parallel(model.describe(architecture, **SIZES | changes), device_config)
    evaluator = LossEvaluator(network, None, 1.0, 2, device_config)

    def measured():
        model.backward(network, TOKENS, 2)
        return evaluator.token_losses(TOKENS), torch.cat([p.grad.flatten() for p in network.parameters()])

    ours = measured()
    assert set(attention) == {(4, 4, 4, False)}
    AttentionInterface.register("sdpa", sdpa_attention_forward)  # until the next model is built
    torch.testing.assert_close(ours, measured(), rtol=1e-5, atol=1e-6)
    assert attention[-1][-1] or "sliding_window" in changes  # with a mask, transformers repeats them too


def test_in_bf16_heads_are_still_shared(attention):
    model.token_losses(model.build(model.describe(**SIZES)), TOKENS, DeviceConfig(bf16=True))
    assert set(attention) == {(4, 2, 2, True)}


@pytest.mark.parametrize("bf16", [False, True])
def test_what_one_process_keeps_for_the_backward_pass_matches_the_estimate(bf16):
    spec, kept = model.describe(**SIZES | {"hidden_size": 64, "intermediate_size": 176}), {}
    network = model.build(spec)

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        losses = model.token_losses(network, TOKENS, DeviceConfig(bf16=bf16))
    for param in network.parameters():
        kept.pop(param.data_ptr(), None)
    assert sum(kept.values()) == pytest.approx(
        MemoryEstimate.of(spec, 64, 2).forward_bytes(losses.numel(), bf16), rel=0.1
    )


def precisions():
    backends = torch.backends
    operations = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv
    return {operation.fp32_precision for operation in operations}


@pytest.mark.parametrize(
    "meddle",
    [
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cudnn, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    ],
)
def test_tf32_is_off_in_every_pass_whatever_a_library_has_set(meddle):
    network, seen = model.build(model.describe(**SIZES)), []
    evaluator = LossEvaluator(network, None, 1.0, 3)
    network.lm_head.register_forward_hook(lambda *_: seen.append(precisions()))
    network.lm_head.weight.register_hook(lambda _: seen.append(precisions()))
    for measure in evaluator.token_losses, evaluator.backward:
        try:
            meddle()
            assert "tf32" in precisions()
            measure(TOKENS)
        finally:
            forbid_tf32()
    assert seen == [{"ieee"}] * 3
