"""Settings, addresses and the guard, as functions. Nothing here opens a socket."""

import socket

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from neurons.common.errors import UserError
from neurons.storage import StoreError
from neurons.storage.addresses import Address, Url
from neurons.storage.http_store import HttpStore
from neurons.storage.s3 import S3Store
from neurons.storage.settings import BucketSettings
from neurons.storage.ssrf import allowed_ips

URL = Url.parse("https://bucket.invalid")
R2 = "acct.r2.cloudflarestorage.com"
NOWHERE = HttpStore(resolve=lambda name: [])


def settings(**changes):
    keys = {"key_id": "write-id", "secret": "write-secret", "read_key_id": "ID", "read_secret": "a/b+c"}
    return BucketSettings(**{"name": "runs", "endpoint": "https://s.invalid", **keys, **changes})


@pytest.mark.parametrize(
    ("changes", "address"),
    [
        ({"prefix": "5Grw"}, "s3://ID:a%2Fb+c@s.invalid/runs/5Grw"),
        ({"endpoint": f"https://{R2}/", "region": "us-east-1"}, f"s3://ID:a%2Fb+c@{R2}/runs"),
        (
            {"endpoint": "https://s.invalid:9000", "region": "x"},
            "s3://ID:a%2Fb+c@s.invalid:9000/runs?region=x",
        ),
        ({"endpoint": "http://[::1]:9000"}, "s3+http://ID:a%2Fb+c@[::1]:9000/runs"),
        ({"public_url": "https://cdn.invalid/runs/", "prefix": "a/b/"}, "https://cdn.invalid/runs/a/b"),
    ],
)
def test_an_address_is_compact_and_reads_back(changes, address):
    published = settings(**changes).published
    assert (published.encode(), Address.parse(address)) == (address, published)


@pytest.mark.parametrize(
    "endpoint",
    [
        None,
        "https://s3.amazonaws.com",
        "https://S3.dualstack.eu-west-1.amazonaws.com.",
        "https://s3.cn-north-1.amazonaws.com.cn",
    ],
)
def test_on_amazon_only_a_public_url_goes_on_chain(endpoint):
    with pytest.raises(
        UserError, match=r"no read key of Amazon S3 goes on chain.*GAUNTLET_BUCKET_PUBLIC_URL"
    ):
        settings(endpoint=endpoint)
    public = "https://runs.s3.eu-west-1.amazonaws.com"
    assert settings(endpoint=endpoint, public_url=public).published.encode() == public


def test_an_amazon_address_that_an_earlier_release_put_on_chain_still_parses():
    address = Address.parse("s3://ID:a%2Fb+c@s3.eu-west-1.amazonaws.com/runs/5Grw")
    assert (address.key.region, address.key.secret) == ("eu-west-1", "a/b+c")


def test_r2_is_signed_for_the_region_auto():
    assert settings(endpoint=f"https://{R2}").write_key.region == "auto"


def test_no_key_shows_in_a_repr():
    text = repr([settings(), settings().published, settings().write_key])
    assert not [word for word in ("write-id", "write-secret", "ID", "a/b+c") if word in text]


@pytest.mark.parametrize(
    ("changes", "variable"),
    [
        ({"name": "s3://runs"}, "BUCKET "),
        ({"region": "eu west"}, "REGION"),
        ({"region": "auto", "endpoint": None}, "is auto.*ENDPOINT"),
        ({"key_id": ""}, "BUCKET_KEY_ID"),
        ({"secret": "write-secret\n"}, "BUCKET_SECRET"),
        ({"endpoint": R2}, "ENDPOINT"),
        ({"endpoint": f"https://{R2}/runs"}, "ENDPOINT must end at the host"),
        ({"endpoint": "http://store.invalid"}, "ENDPOINT must use https"),
        ({"endpoint": "https://write-id:write-secret@store.invalid"}, "ENDPOINT"),
        ({"read_key_id": None, "read_secret": None}, "PUBLIC_URL"),
        ({"read_secret": None}, "READ_SECRET"),
        ({"read_key_id": "write-id"}, "READ_KEY_ID is part of the write key"),
        ({"read_secret": "write-secret"}, "READ_SECRET is part of the write key"),
        ({"read_secret": "/" * 110}, "337.*READ_SECRET"),
        ({"public_url": "https://cdn.invalid/?write-secret"}, "PUBLIC_URL"),
        ({"public_url": "https://cdn.invalid/write-secret"}, "would publish"),
        ({"public_url": "https://cdn.invalid/é"}, "PUBLIC_URL"),
        ({"prefix": "../up"}, "prefix"),
    ],
)
def test_nonsense_is_refused_by_its_variable(changes, variable):
    with pytest.raises(UserError, match=variable) as caught:
        settings(**changes)
    assert "write-secret" not in str(caught.value)


def test_an_address_may_just_fill_a_commitment():
    url = "https://cdn.invalid/".ljust(335, "x")
    assert len(settings(public_url=url, prefix="a").published.encode()) == 337
    with pytest.raises(UserError, match="338"):
        settings(public_url=url, prefix="ab")


@pytest.mark.parametrize("url", ["http://cdn.invalid", "https://localhost"])
def test_a_store_that_nobody_could_read_is_refused(url):
    with pytest.raises(UserError, match="GAUNTLET_BUCKET_PUBLIC_URL"):
        S3Store(settings(public_url=url))


NOT_PUBLIC = """
    0.0.0.0 10.0.0.1 100.64.0.1 168.63.129.16 169.254.169.254 172.16.0.1 192.0.0.8 192.0.2.1 192.168.1.1
    198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::10.0.0.1 ::ffff:10.0.0.1 ::ffff:0:10.0.0.1
    64:ff9b::10.0.0.1 64:ff9b::127.0.0.1 64:ff9b:1::1 2001::1 2001:db8::1 2002:a00:1::1 fc00::1 fe80::1%eth0
    fec0::1 ff02::1
"""


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("ip", NOT_PUBLIC.split())
def test_one_ip_that_is_not_public_closes_a_host(ip, local):
    with pytest.raises(StoreError, match="not a public host"):
        allowed_ips(URL, local=local, resolve=lambda name: ["8.8.8.8", ip])


@pytest.mark.parametrize("ip", ["127.0.0.1", "127.9.9.9", "::1"])
def test_loopback_is_open_only_to_a_local_run(ip):
    assert allowed_ips(URL, local=True, resolve=lambda name: [ip]) == [ip]
    with pytest.raises(StoreError, match="not a public host"):
        allowed_ips(URL, local=False, resolve=lambda name: [ip])


def test_a_public_host_is_open_over_https_only():
    ips = ["8.8.8.8", "2606:4700::1111", "64:ff9b::808:808"]
    assert allowed_ips(URL, local=False, resolve=lambda name: ips) == ips
    with pytest.raises(StoreError, match="only https"):
        allowed_ips(Url.parse("http://bucket.invalid"), local=False, resolve=lambda name: ips)


@pytest.mark.parametrize("error", [socket.gaierror(socket.EAI_NONAME, "no"), UnicodeError("label too long")])
def test_a_name_that_does_not_resolve(error):
    def resolve(name):
        raise error

    with pytest.raises(StoreError, match="does not resolve"):
        allowed_ips(URL, local=False, resolve=resolve)


@given(
    st.sampled_from(["", "https://", "s3://id:SECRET@", "s3://id:SECRET", "s3+http://%ff:SECRET@"]),
    st.lists(st.sampled_from([*"[]:/@?#%.a0\\\n\x00é", "::", "host", "/b", "?region=", "99999"])).map(
        "".join
    ),
)
@example("s3://id:SECRET@", "[::::]/bucket")
@example("s3://id:SECRET@", "../bucket")
def test_any_address_gives_a_store_error_that_is_safe_to_publish(front, rest):
    with pytest.raises(StoreError) as caught:
        NOWHERE.read(front + rest, "key", limit=1, timeout_s=10)
    assert str(caught.value).isprintable()
    assert "secret" not in str(caught.value).lower()
