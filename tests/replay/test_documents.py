"""A signed record is read the same however its JSON is laid out, and odd JSON is refused."""

import json

import pytest

from neurons.common.errors import FormatError
from neurons.protocol import documents
from neurons.protocol.documents import read_signed, sha256
from neurons.protocol.records import Record
from neurons.sandbox.subnet import throwaway_key
from tests.cli.test_replay import GOLDEN

DATA = (GOLDEN / "records" / "00000002.json").read_bytes()


def test_another_layout_gives_the_same_record_and_digest():
    indented = read_signed(Record, json.dumps(json.loads(DATA), indent=1).encode())
    as_written = read_signed(Record, DATA)
    assert (as_written.doc, as_written.digest) == (indented.doc, indented.digest)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b'"number":2', b'"number":7,"number":2', "repeated"),
        (b'"uid":0', b'"uid":9,"uid":0', "repeated"),
        (b'"number":2', b'"number":NaN', "not valid JSON"),
        (b'"number":2', b'"number":1e999', "not valid JSON"),
        (b'"number":2', b'"number":2.0', "not valid at"),
        (b'"number":2', b'"number": 2', "signature"),
        (b'"number":2', b'"number":2,"o":1', "not valid at"),
        (b'"kind":"record"', b'"kind":"tip"', "not a record"),
    ],
)
def test_a_signature_on_the_very_bytes_does_not_excuse_them(old, new, words):
    body = documents.canonical(json.loads(DATA)["body"]).replace(old, new, 1)
    signature = throwaway_key(0, "v").sign(b"gauntlet:" + sha256(body).encode()).hex()
    with pytest.raises(FormatError, match=words):
        read_signed(Record, b'{"body":%b,"signature":"%b"}' % (body, signature.encode()))


def test_nothing_may_lie_beside_the_body():
    with pytest.raises(FormatError, match="not a signed record"):
        read_signed(Record, DATA[:-1] + b',"z":1}')
