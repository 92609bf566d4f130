import codecs
import gzip
import io
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from neurons.common.errors import UserError
from neurons.corpus import jsonl, streams
from neurons.corpus.notes import Note
from neurons.corpus.text import read_corpus
from tests.corpus.corpora import lines, prose, read

TEXTS = ["Un café,\nà côté.", prose(15_000), "Zwölf Boxkämpfer"]
LINES = lines(TEXTS, ensure_ascii=False)
BYTES = LINES.encode()
SKIPPABLE = b"\x50\x2a\x4d\x18\x02\x00\x00\x00ab"


def parquet(column, name="text"):
    stream = io.BytesIO()
    pq.write_table(pa.table({"id": range(len(column)), name: column}), stream, row_group_size=2)
    return stream.getvalue()


def saved(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    return tmp_path / name


FORMS = {
    "plain.jsonl": BYTES,
    "escaped.ndjson": lines(TEXTS).encode(),
    "no-last-newline.json-lines": BYTES.strip(),
    "WINDOWS.JSONL": codecs.BOM_UTF8 + BYTES.replace(b"\n", b"\r\n"),
    "mac.jsonl": BYTES.replace(b"\n", b"\r"),
    "blank-lines.jsonl": b"\n" + BYTES.replace(b"\n", b"\n \n"),
    "joined.jsonl": BYTES.replace(b"\n", b"\n" + codecs.BOM_UTF8),
    "utf-16.jsonl": LINES.encode("utf-16"),
    "utf-32.jsonl": LINES.encode("utf-32"),
    "latin-1.jsonl": LINES.encode("latin-1"),
    "utf-16-be.jsonl": codecs.BOM_UTF16_BE + LINES.encode("utf-16-be"),
    "part-00000": BYTES,
    "spaced-00000": BYTES.replace(b'{"', b'{ "'),
    "c4.00001-of-01024.json.gz": gzip.compress(BYTES),
    "members.JSONL.GZ": gzip.compress(BYTES[:99]) + gzip.compress(BYTES[99:]),
    "unpacked.jsonl.gz": BYTES,
    "frames.jsonl.zst": SKIPPABLE + zstandard.compress(BYTES[:99]) + zstandard.compress(BYTES[99:]),
    "plain.parquet": parquet(TEXTS),
    "000000_0": parquet(TEXTS),
    "dictionary.parquet": parquet(pa.array(TEXTS).dictionary_encode()),
    "large.parquet": parquet(pa.array(TEXTS, pa.large_string())),
    "binary.PARQUET": parquet([text.encode() for text in TEXTS]),
    "packed.parquet.gz": gzip.compress(parquet(TEXTS)),
    "packed.parquet.zst": zstandard.compress(parquet(TEXTS)),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_documents(tmp_path, name):
    documents, remarks = read(saved(tmp_path, name, FORMS[name]))
    assert documents == TEXTS
    assert remarks == ({Note.WINDOWS_1252: 1} if "latin" in name else {})


@pytest.mark.parametrize("name", [name for name in FORMS if name.lower().endswith(("jsonl", "ndjson"))])
def test_the_demo_reads_the_same_documents_from_json_lines(tmp_path, name):
    assert read_corpus(saved(tmp_path, name, FORMS[name]), 10**6).texts == TEXTS


def test_the_demo_stops_at_its_limit_within_json_lines(tmp_path):
    corpus = read_corpus(saved(tmp_path, "a.jsonl", lines(["abcdefgh"] * 99).encode()), 20)
    assert (corpus.texts, corpus.cut) == (["abcdefgh", "abcdefgh", "abcd"], True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("short", range(1, 7))
def test_a_character_or_a_line_ending_may_span_two_blocks(tmp_path, encoding, short):
    text = "a" * (streams.BLOCK_BYTES - short) + "€\né"
    assert read(saved(tmp_path, "a.txt", text.replace("\n", "\r\n").encode(encoding)))[0] == [text]


def test_what_is_skipped_or_replaced_is_counted(tmp_path):
    folder = tmp_path / "in"
    (folder / "b").mkdir(parents=True)
    saved(folder, "b/a.jsonl", lines([None, "", " \n", "half \ud83d", "a\u2028b"]).encode())
    saved(folder, "c.parquet", parquet([None, "last"]))
    for name, data in {
        "a.md": b"first",
        ".hidden": b"x",
        "d.bin": bytes(9),
        "e.txt": b"",
        "f.jsonl": b"\n",
    }.items():
        saved(folder, name, data)
    (folder / "loop").symlink_to(folder)
    (folder / "same.md").symlink_to("a.md")
    assert read(folder) == (
        ["first", "half \ufffd", "a\u2028b", "last"],
        {
            Note.EMPTY_DOCUMENT: 4,
            Note.EMPTY_FILE: 2,
            **dict.fromkeys(
                [Note.HIDDEN, Note.NOT_TEXT, Note.NOT_A_FILE, Note.GIVEN_TWICE, Note.UNREADABLE], 1
            ),
        },
    )


BAD = {
    "broken.jsonl": (b'{"text": "a"}\n\n{"text": "b', "line 3 is not valid JSON"),
    "list.json": (b'[{"text": "a"}]', "line 1 is not a JSON object"),
    "deep.jsonl": (b"[" * 100_000, "line 1 is not valid JSON"),
    "fields.jsonl": (b'{"id": 1, "body": "a"}', "line 1 has no field 'text' (fields found: 'id', 'body')"),
    "number.jsonl": (b'{"text": "a"}\r\n{"text": 0}', "line 2 has a number in 'text'"),
    "unmarked.jsonl": (LINES.encode("utf-16-le"), "without a byte order mark"),
    "cut.jsonl.gz": (gzip.compress(BYTES)[:-4], "is cut off"),
    "cut.jsonl.zst": (zstandard.compress(BYTES)[:-4], "is cut off"),
    "second-cut.txt.zst": (zstandard.compress(BYTES) + zstandard.compress(BYTES)[:20], "is cut off"),
    "damaged.txt.gz": (gzip.compress(BYTES)[:-8] + bytes(8), "is damaged"),
    "damaged.txt.zst": (zstandard.compress(BYTES) + b"and more", "is damaged"),
    "cut.parquet": (parquet(TEXTS)[:-9], "is not a whole Parquet file"),
    "pointer.parquet": (b"version 1\noid sha256:0\n", "is not a whole Parquet file"),
    "fields.parquet": (parquet(TEXTS, "body"), "has no field 'text' (fields found: 'id', 'body')"),
    "number.parquet": (parquet([1, 2]), "has int64 in 'text'"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_is_named(tmp_path, name):
    data, message = BAD[name]
    with pytest.raises(UserError, match=f"{name}.*{re.escape(message)}"):
        read(saved(tmp_path, name, data))


def streamed(source, step):
    """As if every line were too long to hold."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsonl, "LONG_LINE", 200)
        source = source.replace("{", " " * 100 + "{" + '"pad": "' + "x" * 200 + '", ', 1)
        chunks = [source[i : i + step] for i in range(0, len(source), step)]
        return ["".join(parts) for _, parts in jsonl.documents(chunks, "file", "text")]


AWKWARD = st.lists(st.sampled_from([*'a"\\{}[]:,\n é😀u', "text", "\ud83d", "\ude00"])).map("".join)


@given(AWKWARD, AWKWARD, st.integers(1, 40))
def test_a_long_line_gives_what_the_json_library_gives(text, other, step):
    line = json.dumps({"a": other, "b": [{"text": other}, 1], "text": text, "c": "text", "d": None})
    assert streamed(line + '\n{"text": "next"}', step) == [json.loads(line)["text"], "next"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a', "not valid JSON"),
        ('{"text": "a"', "not valid JSON"),
        ('{"text": "\\q"}', "not valid JSON"),
        ('{"text": "\\u12 and so on and on"}', "not valid JSON"),
        ('{"text": "a"} more', "not valid JSON"),
        ('{"text": ["a"]}', "has a list in 'text'"),
        ('{"body": {"text": "a"}}', "fields found: 'pad', 'body'"),
        ('{"text": "a", "text": "b"}', "has 'text' twice"),
        ('[{"text": "a"}]', "not a JSON object"),
    ],
)
def test_a_bad_long_line_is_named(line, message):
    with pytest.raises(UserError, match=f"file, line 2 .*{message}"):
        streamed("\n" + line, 7)
