"""Reads from hosts that misbehave."""

import gzip
import random
import shutil
import socket
import ssl
import subprocess
import threading

import pytest

from neurons.storage import StoreError, download
from neurons.storage.http_store import HttpStore
from tests.storage.hosts import PATIENCE_S, in_turn

DATA = random.Random(0).randbytes(1000)
OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


def good(request):
    request.serve(DATA)


def read(reader, address, limit=100, start=0, timeout_s=PATIENCE_S / 2):
    return reader.read(address, "key", limit=limit, start=start, timeout_s=timeout_s)


def raw(data):
    return lambda request: (request.wfile.write(data), request.hang_up())


def endless(head, unit):
    def script(request):
        request.wfile.write(head)
        for _ in range(2**27 // (2**16)):
            request.wfile.write(unit * (2**16 // len(unit)))
        request.hang_up()

    return script


def redirect(location):
    return lambda request: request.reply(302, headers={"Location": location})


@pytest.mark.parametrize(
    "script",
    [
        lambda request: (request.hang(), good(request)),
        lambda request: request.trickle(OK + b"Content-Length: 0\r\nX: " + b"x" * 100 + b"\r\n\r\n"),
        lambda request: (request.reply(200, headers={"Content-Length": 100}), request.trickle(DATA[:100])),
        lambda request: (request.server.over.wait(0.2), redirect("/again")(request)),
    ],
    ids=["hang", "headers", "body", "redirects"],
)
def test_one_deadline_covers_the_whole_transfer(reader, host, script):
    with pytest.raises(StoreError, match="in time"):
        read(reader, host(script).url, timeout_s=0.3)


def test_the_deadline_covers_the_look_up_and_the_handshake(reader, host, closing):
    server = host(good)
    slow = closing(
        HttpStore(local=True, resolve=lambda name: (server.over.wait(PATIENCE_S), ["127.0.0.1"])[1])
    )
    with pytest.raises(StoreError, match="in time"):
        read(slow, server.url, timeout_s=0.2)
    assert not server.connections
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(StoreError, match="in time"):
        read(reader, f"https://127.0.0.1:{mute.getsockname()[1]}", timeout_s=0.2)


@pytest.mark.parametrize(
    "fault",
    [
        lambda request: request.reply(429),
        lambda request: request.reply(503, headers={"Retry-After": "soon"}),
        lambda request: request.hang_up(),
        raw(OK + b"Content-Length: 100\r\n\r\ncut off"),
    ],
    ids=["429", "503", "reset", "cut"],
)
def test_a_transient_fault_is_retried_but_not_for_ever(reader, host, fault):
    assert read(reader, host(in_turn(fault, fault, good)).url) == DATA[:100]
    with pytest.raises(StoreError, match=r"answered|broke"):
        read(reader, host(fault).url)


def test_a_pause_that_would_pass_the_deadline_is_not_waited_for(reader, host):
    server = host(lambda request: request.reply(429, headers={"Retry-After": PATIENCE_S}))
    with pytest.raises(StoreError, match="429"):
        read(reader, server.url)
    assert len(server.seen) == 1


@pytest.mark.parametrize(
    "script",
    [
        endless(OK + b"\r\n", b"x"),
        endless(OK + b"Content-Length: 999999999999999999999999\r\n\r\n", b"x"),
        endless(OK + b"Content-Length: -1\r\n\r\n", b"x"),
        endless(CHUNKED, b"3\r\nxxx\r\n"),
    ],
    ids=["no length", "huge", "negative", "chunks"],
)
def test_an_endless_body_is_cut_at_the_cap(reader, host, script):
    assert read(reader, host(script).url) == b"x" * 100


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (endless(OK, b"X: " + b"x" * 30_000 + b"\r\n"), "more than was asked"),
        (endless(b"", b"HTTP/1.1 100 Continue\r\n\r\n"), "more than was asked"),
        (endless(CHUNKED + b"0\r\n", b"Trailer: x\r\n"), "more than was asked|broke"),
        (endless(CHUNKED + b"-1\r\n", b"x"), "more than was asked|broke"),
        (lambda r: r.reply(200, gzip.compress(bytes(10**6)), {"Content-Encoding": "gzip"}), "compressed"),
        (lambda r: r.reply(206, b"x" * 100, {"Content-Range": "bytes 1-100/1000"}), "another range"),
        (lambda r: r.reply(206, b"x", {"Content-Range": "bytes 0-0/1000"}), "another range"),
        (lambda r: r.reply(206, b"x", {"Content-Range": "bytes 0-99/1000"}), "not as long"),
        (lambda r: r.reply(206, b"x", {"Content-Range": "bytes 0-0/" + "9" * 5000}), "which range"),
        (lambda r: r.reply(403, b"\x1b[2J the-secret <Code>AccessDenied</Code>"), "403: readers may not"),
        (raw(b"\x1b[2J the-secret\r\n\r\n"), "not valid"),
        (raw(OK + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nxx"), "not valid"),
        (redirect("/key"), "redirects too often"),
        (redirect("file:///the-secret"), "not a URL"),
        (redirect("http://[the-secret/"), "not a URL"),
        (redirect("/\x1b\xff"), "not a URL"),
    ],
)
def test_a_bad_answer_is_a_store_error_that_is_safe_to_publish(reader, host, script, message):
    with pytest.raises(StoreError, match=message) as caught:
        read(reader, f"s3+http://the-key:the-secret@127.0.0.1:{host(script).port}/bucket")
    assert str(caught.value).isprintable()
    assert "the-" not in str(caught.value)


def test_a_host_that_ignores_ranges_never_gives_the_wrong_bytes(reader, host):
    server = host(lambda request: request.reply(200, DATA))
    assert [read(reader, server.url), read(reader, server.url, 2000)] == [DATA[:100], DATA]
    with pytest.raises(StoreError, match="does not serve ranges"):
        read(reader, server.url, start=5)


def test_connections_are_reused_and_a_closed_one_is_replaced(reader, host):
    server = host(in_turn(*[good] * 20, lambda request: (good(request), request.hang_up()), good))
    for start in range(30):
        assert read(reader, server.url, 4, start) == DATA[start : start + 4]
    assert len(server.connections) == 2


def test_a_redirect_is_followed_without_the_signature(reader, host):
    there = host(good)
    here = host(redirect(f"{there.url}/moved?token=1"))
    assert read(reader, f"s3+http://id:secret@127.0.0.1:{here.port}/bucket", start=7) == DATA[7:107]
    assert ["Authorization" in server.seen[0].headers for server in (here, there)] == [True, False]


def test_we_connect_to_the_ip_that_was_checked_and_check_again_after_a_redirect(host, closing):
    # Loopback comes first, so even a broken guard would reach only our own server.
    ips = {"first.invalid": ["127.0.0.1"], "second.invalid": ["127.0.0.1", "10.0.0.1"]}
    there = host(good)
    here = host(redirect(f"http://second.invalid:{there.port}/"))
    with pytest.raises(StoreError, match="not a public host"):
        read(closing(HttpStore(local=True, resolve=ips.__getitem__)), f"http://first.invalid:{here.port}")
    assert (here.seen[0].headers["Host"], there.connections) == (f"first.invalid:{here.port}", [])


@pytest.mark.parametrize(("scheme", "message"), [("http", "only https"), ("https", "not a public host")])
def test_this_machine_is_closed_unless_the_run_is_local(host, closing, scheme, message):
    server = host(good)
    with pytest.raises(StoreError, match=message):
        read(closing(HttpStore()), f"{scheme}://127.0.0.1:{server.port}")
    assert not server.connections


def test_a_subnet_of_reads_is_in_flight_at_once(reader, host):
    everyone = threading.Barrier(256, timeout=PATIENCE_S)
    server = host(lambda request: (everyone.wait(), good(request)))
    pieces = reader.map(lambda start: read(reader, server.url, 1, start, PATIENCE_S), range(256))
    assert b"".join(pieces) == DATA[:256]


def test_a_reader_cannot_write(reader):
    with pytest.raises(StoreError, match="only reads"):
        reader.write("a", b"")


class TestLargeObjects:
    @pytest.fixture(autouse=True)
    def small_pieces(self, monkeypatch):
        monkeypatch.setattr(download, "PIECE_BYTES", 200)

    def test_the_pieces_come_in_parallel(self, reader, host):
        workers = threading.Barrier(4, timeout=PATIENCE_S)
        server = host(in_turn(good, lambda request: (workers.wait(), good(request))))
        assert read(reader, server.url, 2**60, start=3) == DATA[3:]

    @pytest.mark.parametrize("etag", ['"one"', 'W/"weak"', None])
    @pytest.mark.parametrize("conditional", [True, False])
    def test_two_versions_are_never_mixed(self, reader, host, etag, conditional):
        def newer(request):
            if not conditional:
                del request.headers["If-Match"]
            request.serve(DATA[::-1], '"two"' if etag == '"one"' else etag)

        server = host(in_turn(lambda request: request.serve(DATA, etag), newer))
        assert read(reader, server.url, 2000) == DATA[::-1]

    def test_a_host_without_ranges_still_gives_all(self, reader, host):
        assert read(reader, host(lambda request: request.reply(200, DATA)).url, 900) == DATA[:900]

    def test_a_huge_announced_size_allocates_nothing(self, reader, host):
        def boast(request):
            request.reply(206, DATA[:200], {"Content-Range": f"bytes 0-199/{2**59}", "ETag": '"one"'})

        with pytest.raises(StoreError, match="another range"):
            read(reader, host(boast).url, 2**60)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_https_checks_the_certificate_against_the_name(host, closing, tmp_path, monkeypatch):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=x -addext subjectAltName=DNS:bucket.invalid"
    subprocess.run([*make.split(), "-keyout", key, "-out", cert], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(cert, key)
    last = {"Connection": "close"}
    server = host(in_turn(good, good, lambda request: request.reply(200, DATA * 99, last)), tls=tls)
    address = f"https://bucket.invalid:{server.port}"

    def new_reader():
        return closing(HttpStore(local=True, resolve=lambda name: ["127.0.0.1"]))

    with pytest.raises(StoreError, match="certificate"):
        read(new_reader(), address)
    monkeypatch.setenv("SSL_CERT_FILE", str(cert))
    reader = new_reader()
    with pytest.raises(StoreError, match="certificate"):
        read(reader, address.replace("bucket", "other"))
    assert [read(reader, address, limit) for limit in (1, 2, 10**6)] == [DATA[:1], DATA[:2], DATA * 99]
    assert len(server.connections) == 1
