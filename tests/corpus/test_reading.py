import codecs
import gzip
import io
import os
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from neurons.common.errors import UserError
from neurons.common.text_files import SAMPLE_BYTES
from neurons.corpus import jsonl
from neurons.corpus.compression import zstd
from neurons.corpus.notes import Note
from neurons.corpus.text import read_corpus
from tests.corpus.corpora import lines, prose, read

TEXTS = ["Un café,\nà côté.", prose(15_000), "Zwölf Boxkämpfer"]
LINES = lines(TEXTS, ensure_ascii=False)
BYTES = LINES.encode()
RUSSIAN = "Привет, мир"
SKIPPABLE = b"\x50\x2a\x4d\x18\x02\x00\x00\x00ab"


def parquet(column, name="text"):
    stream = io.BytesIO()
    pq.write_table(pa.table({"id": range(len(column)), name: column}), stream, row_group_size=2)
    return stream.getvalue()


def with_long_window(data):
    """As `zstd --long=31` writes a stream of unknown length."""
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return compressor.compress(data) + compressor.flush()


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
    "utf-16-le.jsonl": LINES.encode("utf-16-le"),
    "long.jsonl.zst": with_long_window(BYTES),
    "part-00000": BYTES,
    "spaced-00000": BYTES.replace(b'{"', b'{ "'),
    "c4.00001-of-01024.json.gz": gzip.compress(BYTES),
    "members.JSONL.GZ": gzip.compress(BYTES[:99]) + gzip.compress(BYTES[99:]),
    "unpacked.jsonl.gz": BYTES,
    "frames.jsonl.zst": SKIPPABLE + zstd.compress(BYTES[:99]) + zstd.compress(BYTES[99:]),
    "plain.parquet": parquet(TEXTS),
    "000000_0": parquet(TEXTS),
    "dictionary.parquet": parquet(pa.array(TEXTS).dictionary_encode()),
    "large.parquet": parquet(pa.array(TEXTS, pa.large_string())),
    "binary.PARQUET": parquet([text.encode() for text in TEXTS]),
    "packed.parquet.gz": gzip.compress(parquet(TEXTS)),
    "packed.parquet.zst": zstd.compress(parquet(TEXTS)),
}
ENCODINGS = {
    "latin-1.jsonl": "windows_1252",
    "utf-16.jsonl": "utf-16",
    "utf-16-be.jsonl": "utf-16",
    "utf-16-le.jsonl": "utf-16-le",
    "utf-32.jsonl": "utf-32",
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_documents(tmp_path, name):
    documents, remarks = read(saved(tmp_path, name, FORMS[name]))
    assert documents == TEXTS
    assert remarks == ({ENCODINGS[name]: 1} if name in ENCODINGS else {})


@pytest.mark.parametrize("name", FORMS)
def test_the_demo_reads_the_same_documents_from_every_form(tmp_path, name):
    assert read_corpus(saved(tmp_path, name, FORMS[name]), 10**6).texts == TEXTS


def test_the_demo_stops_at_its_limit_within_json_lines(tmp_path):
    corpus = read_corpus(saved(tmp_path, "a.jsonl", lines(["abcdefgh"] * 99).encode()), 20)
    assert (corpus.texts, corpus.cut) == (["abcdefgh", "abcdefgh", "abcd"], True)


def test_the_demo_reads_json_without_the_field_as_plain_text(tmp_path):
    saved(tmp_path, "package.json", b'{\n  "name": "a"\n}')
    assert read_corpus(tmp_path, 99).texts == ['{\n  "name": "a"\n}']


def test_the_demo_reads_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, gzip.compress(b"some text"))
    os.close(writing)
    assert read_corpus(Path(f"/dev/fd/{reading}"), 99).texts == ["some text"]
    os.close(reading)


def test_the_demo_names_the_encoding_of_a_file_that_it_reads_only_in_part(tmp_path):
    corpus = read_corpus(saved(tmp_path, "a.txt", (RUSSIAN * 999).encode("cp1251")), 6)
    assert corpus.texts == ["Привет"]
    assert corpus.decoding == ["Files that are not UTF-8, read as cp1251: 1, starting at a.txt"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("short", range(1, 7))
def test_a_character_or_a_line_ending_may_span_the_end_of_the_sample(tmp_path, encoding, short):
    text = "Un café, à côté. ".ljust(SAMPLE_BYTES - short - 4, "a") + "aaaa€\né"
    assert read(saved(tmp_path, "a.txt", text.replace("\n", "\r\n").encode(encoding)))[0] == [text]


@pytest.mark.parametrize(
    "text",
    [
        "café \ufffd \ufffd",
        "hello ~{<:Ky2;S{#,~} there",
        "a \x1b$B$3$s\x1b(B b",
        "\x1b[31mred\x1b[0m\n" * 9,
        "%PDF- is a signature",
        '<meta charset="windows-1251">' + "a" * SAMPLE_BYTES + "é",
    ],
    ids=["replacement characters", "HZ", "ISO-2022", "colours", "a signature", "a late accent"],
)
def test_valid_utf8_is_read_as_utf8(tmp_path, text):
    assert read(saved(tmp_path, "a.txt", text.encode()))[0] == [text]


@pytest.mark.parametrize(
    ("text", "encoding", "note"),
    [
        (RUSSIAN, "cp1251", "cp1251"),
        ("こんにちは世界", "shift_jis", "cp932"),
        ("It’s “fine” — really", "cp1252", "windows_1252"),
        ("The crème was good, and voilà.", "latin-1", "windows_1252"),
        ("El niño comió mañana", "latin-1", "windows_1252"),
    ],
)
def test_another_encoding_is_detected_and_named(tmp_path, text, encoding, note):
    assert read(saved(tmp_path, "a.txt", text.encode(encoding))) == ([text], {note: 1})


def test_a_given_encoding_overrides_the_detected_one(tmp_path):
    polish = "Zażółć gęślą jaźń"
    saved(tmp_path, "a.txt", polish.encode("cp1250"))
    saved(tmp_path, "b.bin", bytes(9))
    assert read(tmp_path, "Windows-1250") == ([polish], {"cp1250": 1, Note.NOT_TEXT: 1})
    with pytest.raises(UserError, match=r"a\.txt is not utf-16"):
        read(tmp_path, "utf-16")

    damaged = saved(tmp_path, "c.txt", b"caf\xc3\xa9 \xe9 caf\xc3\xa9")
    assert read(damaged, "utf-8") == (["café \ufffd café"], {Note.UNREADABLE: 1})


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
    "binary.jsonl": (bytes(99), "is binary"),
    "cut.jsonl.gz": (gzip.compress(BYTES)[:-4], "is cut off"),
    "cut.jsonl.zst": (zstd.compress(BYTES)[:-4], "is cut off"),
    "second-cut.txt.zst": (zstd.compress(BYTES) + zstd.compress(BYTES)[:20], "is cut off"),
    "damaged.txt.gz": (gzip.compress(BYTES)[:-8] + bytes(8), "is damaged"),
    "damaged.txt.zst": (zstd.compress(BYTES) + b"and more", "is damaged"),
    "cut.parquet.gz": (gzip.compress(parquet(TEXTS))[:-4], "is cut off"),
    "late-cut.txt.zst": (zstd.compress(BYTES * 30)[:-4], "is cut off"),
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


def test_a_line_over_the_limit_is_refused(tmp_path, monkeypatch):
    line = '{"text": "abc"}\n'
    monkeypatch.setattr(jsonl, "MAX_LINE_CHARS", len(line) - 1)
    assert read(saved(tmp_path, "a.jsonl", (line + line.strip()).encode()))[0] == ["abc", "abc"]
    with pytest.raises(UserError, match="line 2 has over 15 characters"):
        read(saved(tmp_path, "a.jsonl", (line + " " + line).encode()))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a"', "not valid JSON"),
        ('{"text": "\\q"}', "not valid JSON"),
        ('{"text": "a"} more', "not valid JSON"),
        ('{"text": ["a"]}', "has a list in 'text'"),
        ('{"body": {"text": "a"}}', "fields found: 'body'"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    with pytest.raises(UserError, match=f"a.jsonl, line 2 .*{message}"):
        read(saved(tmp_path, "a.jsonl", f"\n{line}".encode()))


def test_czech_is_read_from_windows_1250_and_from_utf8_with_a_bad_byte(tmp_path):
    czech = "Babička měla ráda své děti a každý večer jim četla příběhy o žlutém koni. " * 20
    saved(tmp_path, "a.txt", czech.encode("cp1250"))
    saved(tmp_path, "b.txt", b"\xff" + czech.encode())
    assert read(tmp_path) == ([czech, "\ufffd" + czech], {"cp1250": 1, Note.UNREADABLE: 1})
