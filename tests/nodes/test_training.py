import codecs
import gzip
from functools import partial

import pytest
import torch

import sparseloco
from neurons.common.errors import UserError
from neurons.corpus import text
from neurons.protocol.manifest import ModelSpec
from neurons.training import model
from neurons.training.devices import DeviceConfig
from neurons.training.factory import ONE_RANK
from tests.nodes.harness import Net, draft
from tests.sparseloco.inputs import bits, tensors

PROSE = "Un café, s'il vous plaît.\nÇa coûte 3 £.\n"


@pytest.mark.parametrize(
    "saved",
    [
        PROSE.encode(),
        PROSE.encode("utf-8-sig"),
        PROSE.encode("utf-16"),
        codecs.BOM_UTF16_BE + PROSE.encode("utf-16-be"),
        PROSE.encode("utf-32"),
        PROSE.encode("latin-1"),
        PROSE.replace("\n", "\r\n").encode("utf-16"),
        PROSE.replace("\n", "\r").encode(),
    ],
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "mon été.TXT").write_bytes(saved)
    assert (
        text.read_corpus(tmp_path, 1000).texts
        == text.read_corpus(tmp_path / "mon été.TXT", 1000).texts
        == [PROSE]
    )


def test_one_bad_byte_does_not_garble_a_utf8_file():
    assert text.decode(PROSE.encode() + b"\xe9") == PROSE + "\ufffd"


def test_a_folder_is_read_in_order_without_hidden_or_binary_files_and_up_to_the_limit(tmp_path):
    for name, data in {
        "b/z.md": b"two",
        "a": b"one",
        ".git/x": b"no",
        "c.gz": gzip.compress(b"no"),
        "d/e": b"three",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    corpus = text.read_corpus(tmp_path, 8)
    assert (corpus.texts, corpus.skipped, corpus.cut) == (["one", "two", "th"], [tmp_path / "c.gz"], True)


def test_tokens_decode_back_to_the_text():
    tokenizer = text.train_tokenizer([PROSE * 500], 280)
    rows = text.sequences([PROSE * 500, "日本語"], tokenizer, 1)
    assert (
        tokenizer.decode(rows.flatten().tolist(), False) == f"{PROSE * 500}<|endoftext|>日本語<|endoftext|>"
    )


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


def test_the_judge_probes_in_place_and_leaves_no_trace(tmp_path):
    validator = Net(tmp_path, "").finish(0).nodes["v"]
    evaluator, params, layout = (
        validator.evaluator,
        validator.global_model.params,
        validator.peer_client.layout,
    )
    data = sparseloco.Compressor(layout.shapes, 256).compress(tensors(layout.shapes))
    update, dense = sparseloco.Payload(data, layout), sparseloco.decompress(data, layout.shapes)
    start = {name: param.clone() for name, param in params.items()}

    with pytest.raises(MemoryError), evaluator.moved(update, 0.3):
        assert all(
            torch.allclose(params[name], start[name] - 0.3 * dense[name], atol=1e-6) for name in params
        )
        raise MemoryError
    assert bits(params) == bits(start)

    def loss(scale):
        with evaluator.moved(update, scale):
            return sum(evaluator.losses(range(20))) / 20

    assert evaluator.gradient(range(20))(update) == pytest.approx((loss(-1e-3) - loss(1e-3)) / 2e-3, rel=0.02)


def test_the_micro_batch_does_not_change_the_gradient(tmp_path):
    validator = Net(tmp_path, "").nodes["v"]
    network, batch, grads = validator.evaluator.model, validator.data.batch(range(7)), []
    for micro_batch in (3, 7):
        model.backward(network, batch, micro_batch)
        grads.append(torch.cat([param.grad.flatten() for param in network.parameters()]))
    assert torch.allclose(*grads, atol=1e-6)


@pytest.mark.parametrize("option", ["checkpointed", "compiled", "error_on_host"])
def test_an_option_that_saves_memory_or_time_changes_no_payload(monkeypatch, option):
    traced, made = [], draft()
    # Traced, but run as it is: generating code would take a compiler and half a minute.
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: traced.append(1) or graph)
    )
    batch, payloads, passes = torch.arange(96).view(4, 24), [], []
    for device_config in DeviceConfig(), DeviceConfig(**{option: True}):
        trainer, _ = ONE_RANK.for_miner(made.manifest.doc, 4, device_config)
        if option == "checkpointed":
            model.blocks(trainer.model)[0].mlp.register_forward_pre_hook(lambda *_: passes.append(1))
        trainer.train(made.params, 0, [batch])
        payloads.append(trainer.compress(made.params))
    assert payloads[0] == payloads[1]
    assert (bool(traced), len(passes)) == (option == "compiled", 3 * (option == "checkpointed"))
