import re

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import sparseloco
from gauntlet.evidence import Outcome
from neurons.corpus import text
from neurons.training.factory import ModelFactory
from neurons.training.model import parameters
from scripts import pretrained
from tests.nodes.harness import corpus
from tests.replay.tools import Command


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    """A model with tied embeddings, saved in half precision as SmolLM2 is, and a text."""
    folder, texts = tmp_path_factory.mktemp("origin"), corpus().texts
    sizes = LlamaConfig(
        vocab_size=512,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=0,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(sizes, dtype=torch.bfloat16).save_pretrained(folder / "model")
    text.train_tokenizer(texts, 512).save(str(folder / "model/tokenizer.json"))
    (folder / "book.txt").write_text("\n".join(texts), "utf-8")
    return ["--model", str(folder / "model"), "--data", str(folder / "book.txt")]


def test_a_pretrained_model_goes_through_a_subnet_and_out_again(options, tmp_path, capsys, monkeypatch):
    out, game = tmp_path / "run", ["--miners", "honest=3,wrong_data,noise", "--windows", "3", "--lr", "1e-3"]
    assert pretrained.main([*options, *game, "--out", str(out)]) == 0
    printed = capsys.readouterr().out
    assert len(re.findall(r"^\d honest +ok +passed ", printed, re.MULTILINE)) == 3 * 2
    assert len(re.findall(r"^\d (wrong_data|noise) +ok +failed ", printed, re.MULTILINE)) == 2 * 2

    replay, export = (Command(capsys, monkeypatch, name) for name in ("replay", "export"))
    replayed = replay.json(out)
    assert replayed["matches"]
    assert [miner["pay_share"] > 0.1 for miner in replayed["miners"]] == [True] * 3 + [False] * 2
    first, last = (export.json(out, "--out", tmp_path / str(step), "--step", step) for step in (0, 3))
    assert f"{first['recorded_loss']:.4f} at first, {last['loss']:.4f} at the end" in printed
    origin = AutoModelForCausalLM.from_pretrained(options[1], dtype=torch.float32)
    assert first["model_hash"] == sparseloco.model_hash(parameters(origin))

    # Sharing one network changes nothing that any miner sends.
    monkeypatch.setattr(pretrained, "SharedNetwork", ModelFactory)
    assert pretrained.main([*options, *game, "--out", str(tmp_path / "apart")]) == 0
    assert capsys.readouterr().out.partition("To get")[0] == printed.partition("To get")[0]


def test_it_exits_1_if_the_miners_learn_nothing(options, tmp_path, capsys):
    game = ["--miners", "honest,noise", "--windows", "1", "--lr", "1e-30"]
    assert pretrained.main([*options, *game, "--out", str(tmp_path)]) == 1
    assert "did not fall; a miner that plays honest was never audited" in capsys.readouterr().out


@pytest.mark.parametrize("strategy", ["half", "honest"])
def test_a_cheat_that_passes_an_audit_is_a_miss_and_so_is_an_honest_miner_that_fails_one(strategy):
    right = [("honest", [Outcome.PASSED]), ("noise", [Outcome.FAILED])]
    (miss,) = pretrained.misses(2.0, 1.0, [*right, (strategy, [Outcome.PASSED, Outcome.FAILED])])
    assert f"{strategy} passed 1 of 2" in miss


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (["--miners", "honest=2"], "an honest miner and a cheat"),
        (["--windows", "0"], "outer.steps is 0"),
        (["--lr", "nan"], "inner.lr"),
        (["--sequence-length", "1"], "--sequence-length"),
        (["--model", "./absent"], "does not exist"),
    ],
)
def test_bad_input_exits_2(options, tmp_path, capsys, wrong, cause):
    assert pretrained.main([*options, *wrong, "--out", str(tmp_path)]) == 2
    assert cause in capsys.readouterr().err
