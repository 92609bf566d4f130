import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from neurons.corpus.compression import zstd
from tests.corpus.corpora import lines

WRITERS = {
    "lines.jsonl": lambda path, texts: path.write_text(lines(texts)),
    "one-document.txt.zst": lambda path, texts: path.write_bytes(zstd.compress("".join(texts).encode())),
    "one-group.parquet": lambda path, texts: pq.write_table(
        pa.table({"text": texts}), path, compression="none", use_dictionary=False, write_batch_size=64
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_memory_is_flat_over_a_tenfold_corpus(tmp_path, child, name):
    """From 3 to 30 MB. Long words keep it quick."""
    words = [f"{i:0100}" for i in range(1000)]
    made = Tokenizer(
        models.WordLevel({word: i for i, word in enumerate(["</s>", "?", *words])}, unk_token="?")
    )
    made.pre_tokenizer = pre_tokenizers.CharDelimiterSplit(" ")
    made.save(str(tmp_path / "words.json"))
    options = {"tokenizer": tmp_path / "words.json", "sequence_length": 64}
    peaks = []
    for documents in (3000, 30_000):
        texts = ["".join(words[i * j % (990 + j)] + " " for j in range(10)) for i in range(documents)]
        WRITERS[name](tmp_path / name, texts)
        status, peak_mib = child(inputs=[tmp_path / name], out=tmp_path / str(documents), options=options)
        assert status == 0
        peaks.append(peak_mib)
    assert peaks[1] - peaks[0] < 15, peaks
