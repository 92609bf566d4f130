import json
import subprocess
import sys
from collections import Counter

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from typer.testing import CliRunner

from neurons.cli import app
from neurons.common.errors import UserError
from neurons.corpus import tokenizer
from neurons.corpus.inputs import Inputs
from neurons.corpus.prepare import Options, prepare
from neurons.corpus.prepared import Prepared
from neurons.corpus.reader import CorpusReader
from neurons.corpus.survey import survey
from tests.corpus.corpora import contents, lines, prose, rows


def whole(texts, tokenizer_file, length=64):
    made = tokenizer.load(tokenizer_file)
    ids = [i for text in texts for i in [*made.encode(text).ids, made.token_to_id("<|endoftext|>")]]
    return [tuple(ids[i : i + length]) for i in range(0, len(ids) - length + 1, length)]


def test_every_row_is_in_training_or_held_out(tmp_path, corpus, texts, small):
    result = prepare([corpus], tmp_path / "out", Options(**small))
    (train, held), expected = rows(tmp_path / "out"), whole(texts, small["tokenizer"])
    assert Counter(train + held) == Counter(expected)
    assert len(held) == 8
    assert {shard.sequences for shard in result.index.shards[:-1]} == {50}
    assert len(contents(tmp_path / "out" / "shards")) == len(result.index.shards) + 1


def test_held_out_rows_come_from_all_over_and_never_recur_in_training(tmp_path, small):
    texts = [prose(30_000)] + [prose(100, seed=1)] * 300
    (tmp_path / "a.jsonl").write_text(lines(texts))
    result = prepare([tmp_path / "a.jsonl"], tmp_path / "out", Options(**small | {"held_out": 64}))
    (train, held), expected = rows(tmp_path / "out"), whole(texts, small["tokenizer"])
    assert len(set(held)) == 64
    assert not set(held) & set(train)
    assert result.progress.repeats == len(expected) - len(train) - 64 > 0
    assert {0, 1, 2, 3, 4} <= {10 * expected.index(row) // len(expected) for row in held}


def test_max_tokens_takes_the_start(tmp_path, corpus, texts, small):
    prepare([corpus], tmp_path / "out", Options(**small, max_tokens=64 * 20 + 5))
    train, held = rows(tmp_path / "out")
    assert Counter(train + held) == Counter(whole(texts, small["tokenizer"])[:20])


def test_ids_beyond_two_bytes_and_gaps_between_ids(tmp_path):
    made = Tokenizer(models.WordLevel({"</s>": 0, "?": 1, "a": 2, "b": 70_000}, unk_token="?"))
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    made.save(str(tmp_path / "words.json"))
    (tmp_path / "a.txt").write_text("a a a b b b a")
    options = Options(
        tokenizer=str(tmp_path / "words.json"), sequence_length=2, held_out=1, shard_sequences=1
    )
    assert prepare([tmp_path / "a.txt"], tmp_path / "out", options).index.vocabulary == 70_001
    train, held = rows(tmp_path / "out")
    assert sorted(train + held) == [(2, 0), (2, 2), (2, 70_000), (70_000, 70_000)]


def test_the_sample_is_bounded_and_spread(tmp_path):
    (tmp_path / "a.jsonl").write_text(lines(f"{i:0100}" for i in range(5000)))
    (file,) = Inputs.find([tmp_path / "a.jsonl"]).files
    sample = survey(CorpusReader().read(file), 20_000, None, lambda *_: None).sample
    assert 10_000 < sum(map(len, sample)) <= 20_000
    assert {int(text) // 500 for text in sample} == set(range(10))


def test_the_command_trains_a_tokenizer_and_reports(tmp_path, corpus, texts):
    (corpus / "\x1b[2J.bin").write_bytes(bytes(9))
    out = tmp_path / "out"
    args = ["prepare", str(corpus), "--out", str(out), "--vocabulary", "400", "--sequence-length", "32"]
    done = CliRunner().invoke(app, ["data", *args, "--json"], catch_exceptions=False)
    summary, index = json.loads(done.stdout), Prepared.open(out).index
    assert (summary["documents"], summary["skipped_files"], summary["skipped_documents"]) == (61, 2, 1)
    assert summary["notes"]["empty_document"] == {"count": 1, "first": "a.jsonl, line 31"}
    assert (summary["sequences"], summary["held_out"], index.vocabulary) == (index.sequences, 128, 400)
    assert summary["tokens"] == (index.sequences + 128) * 32 + summary["leftover_tokens"]
    assert "Tokenizing" in done.stderr
    assert "2, starting at \\x1b[2J.bin" in done.stderr
    train, held = rows(out)
    assert Counter(train + held) == Counter(whole(texts, str(out), 32))
    assert "already prepared" in CliRunner().invoke(app, ["data", *args]).stdout


def test_importing_the_command_loads_no_heavy_library():
    code = "import sys, neurons.cli.prepare; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"numpy", "pyarrow", "pydantic", "tokenizers", "torch"} & set(loaded.split())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lines([prose(9000)]) + "{", "line 2"),
        (lines(["too little"]), "too small"),
        (lines([None]), "no text in the inputs. Skipped null or blank documents: 1"),
    ],
    ids=["bad line", "small", "empty"],
)
def test_bad_input_leaves_nothing(tmp_path, small, data, message):
    (tmp_path / "a.jsonl").write_text(data)
    with pytest.raises(UserError, match=message):
        prepare([tmp_path / "a.jsonl"], tmp_path / "out", Options(**small))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("out", "message"),
    [("corpus/out", "within the input"), (".", "holds other files"), ("tokenizer.json", "is a file")],
)
def test_a_folder_that_is_not_ours_is_left_alone(tmp_path, corpus, small, out, message):
    (tmp_path / "tokenizer.json").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(UserError, match=message):
        prepare([corpus], tmp_path / out, Options(**small))
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "options",
    [
        {"vocabulary": 300, "tokenizer": "a"},
        {"end_of_text": "a"},
        {"max_tokens": 128 * 2048},
        {"encoding": "klingon"},
        {"encoding": "hex"},
        {"encoding": ""},
    ],
)
def test_options_that_cannot_work_are_refused(options):
    with pytest.raises(UserError, match="--" + next(iter(options)).replace("_", "-")):
        Options(**options)
