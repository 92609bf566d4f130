import json

import huggingface_hub
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from neurons.common.errors import UserError
from neurons.corpus import tokenizer
from neurons.corpus.encoder import Encoder
from neurons.corpus.pieces import PIECE_CHARS, cut
from tests.corpus.corpora import prose

TEXT = prose(9000, seed=1)
UNSPACED = TEXT.replace(", ", "，").replace(" ", "").replace("\n", "")


def trained(normalizer=None, pre_tokenizer=None, special=("</s>", "<unk>")):
    made = Tokenizer(models.BPE(unk_token="<unk>"))
    made.normalizer, made.pre_tokenizer = normalizer, pre_tokenizer
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=list(special), show_progress=False)
    made.train_from_iterator([*TEXT.split(" ")[:2000], "</s>，\n"], trainer)
    return made


def encoded(made, text, end=0):
    return [i for ids in Encoder(made.to_str().encode(), end).encode(list(cut([text]))) for i in ids]


def model_folder(tmp_path, made, **configs):
    made.save(str(tmp_path / "tokenizer.json"))
    for name, config in configs.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(config))
    return str(tmp_path)


FAMILIES = {
    "gpt-2": (None, pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "prefix space": (None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "metaspace": (None, pre_tokenizers.Metaspace()),
    "llama 2": (normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), None),
    "bert": (normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("text", [TEXT, UNSPACED], ids=["spaced", "unspaced"])
def test_pieces_give_the_tokens_of_the_whole(family, text):
    made = trained(*FAMILIES[family])
    assert len(list(cut([text]))) > 3
    assert encoded(made, text) == [*made.encode(text).ids, 0]


def test_a_text_with_no_safe_place_is_cut_all_the_same(tokenizer_file):
    text, made = "etaoin" * 5000, tokenizer.load(tokenizer_file)
    pieces = list(cut([text]))
    assert max(len(piece.text) for piece in pieces) == PIECE_CHARS
    assert pieces == list(cut(text[i : i + 999] for i in range(0, len(text), 999)))
    assert made.decode(encoded(made, text)) == text


def test_a_special_token_that_text_spells_stays_text(tokenizer_file):
    made = tokenizer.load(tokenizer_file)
    assert made.decode(made.encode("a<|endoftext|>b").ids) == "a<|endoftext|>b"

    words = ["</s>", "<unk>", *"</s>a"]
    unigram = Tokenizer(models.Unigram([(word, -1.0) for word in words], unk_id=1))
    unigram.add_tokens(["</s>"])
    assert [words[i] for i in encoded(unigram, "a</s>?")] == [*"a</s>", "<unk>", "</s>"]


def test_truncation_padding_dropout_and_templates_are_off(tmp_path):
    made = trained(*FAMILIES["gpt-2"])
    expected = made.encode(TEXT).ids
    made.enable_truncation(8)
    made.enable_padding(length=100_000)
    made.model.dropout = 0.5
    made.post_processor = processors.TemplateProcessing(single="</s> $A", special_tokens=[("</s>", 0)])
    loaded = tokenizer.load(model_folder(tmp_path, made))
    assert loaded.encode(TEXT, add_special_tokens=False).ids == expected
    assert encoded(loaded, TEXT) == [*expected, 0]


@pytest.mark.parametrize(
    ("configs", "asked", "expected"),
    [
        ({"tokenizer_config": {"eos_token": "<b>"}, "config": {"eos_token_id": 3}}, None, 2),
        ({"special_tokens_map": {"eos_token": {"content": "<c>"}}}, None, 3),
        ({"tokenizer_config": {"eos_token": None}, "config": {"eos_token_id": [0, 3]}}, None, 0),
        ({"tokenizer_config": {"eos_token": "<b>"}}, "<c>", 3),
        ({}, None, 1),
    ],
)
def test_the_end_of_text_is_found(tmp_path, configs, asked, expected):
    folder = model_folder(tmp_path, trained(special=["<unk>", "</s>", "<b>", "<c>"]), **configs)
    for place in (folder, f"{folder}/tokenizer.json"):
        assert tokenizer.end_of_text(tokenizer.load(place), place, asked) == expected


@pytest.mark.parametrize("asked", [None, "<none>"])
def test_without_an_end_of_text_the_option_is_named(tmp_path, asked):
    folder = model_folder(tmp_path, trained(special=["<unk>", "<b>"]))
    with pytest.raises(UserError, match="--end-of-text, such as <unk>, <b>"):
        tokenizer.end_of_text(tokenizer.load(folder), folder, asked)


def test_what_is_no_tokenizer_is_refused(tmp_path):
    (tmp_path / "other.json").write_text("{}")
    for name, message in [("other.json", "is not a"), ("missing", "does not exist"), ("", "has no")]:
        with pytest.raises(UserError, match=message):
            tokenizer.load(str(tmp_path / name))


def test_older_files_are_converted_without_running_the_code_beside_them(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nhello\n")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"tokenizer_class": "BertTokenizer", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert tokenizer.load(str(tmp_path)).encode("hello", add_special_tokens=False).ids == [5]
    assert not (tmp_path / "ran").exists()


def test_a_hub_name_is_fetched(tmp_path, monkeypatch):
    model_folder(tmp_path, trained(), config={"eos_token_id": 1})

    def download(model, name):
        if model != "some/model" or not (tmp_path / name).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError(name)
        return str(tmp_path / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert tokenizer.end_of_text(tokenizer.load("some/model"), "some/model", None) == 1
    with pytest.raises(UserError, match=r"some/other .* cannot be fetched"):
        tokenizer.load("some/other")
