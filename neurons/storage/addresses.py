"""URLs, and the addresses of buckets as they stand on chain.

An address is `https://host[:port][/path]`, or `s3://KEY:SECRET@host[:port]/bucket[/prefix][?region=REGION]`.
No error here quotes its input, which may hold a secret or text that is unsafe to print.
"""

import re
from dataclasses import dataclass, field, replace
from ipaddress import IPv6Address
from urllib.parse import quote, unquote

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from neurons.storage import PART, StoreError

MAX_ADDRESS = 337  # what a commitment has room for
NOT_A_URL = "the address is not a URL that we can read"
PORTS = {"https": 443, "http": 80}
TOKEN = re.compile(r"[!-~]+")
REGION = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
URL = re.compile(
    r"(?P<scheme>https?)://(?P<host>[A-Za-z0-9._-]{1,253}|\[[0-9A-Fa-f:.]{2,45}\])(?::(?P<port>[0-9]{1,5}))?"
    r"(?P<target>/[!-~]*)?"
)
PATH = re.compile(r"(?:/(?!\.\.?(?:/|$))[A-Za-z0-9._~%:=+,-]+)*/?")
SIGNED = re.compile(
    r"s3(?P<plain>\+http)?://(?P<id>[^:@/]+):(?P<secret>[^:@/]+)@(?P<rest>[^?]+)"
    rf"(?:\?region=(?P<region>{REGION.pattern}))?"
)
AMAZON = re.compile(r"s3\.(?:dualstack\.)?([a-z0-9-]+)\.amazonaws\.com(?:\.cn)?")


@dataclass(frozen=True)
class Url:
    scheme: str
    host: str  # without the brackets of an IPv6 address
    port: int
    target: str  # the path and the query

    @classmethod
    def parse(cls, text: str) -> "Url":
        match = URL.fullmatch(text)
        if not match:
            raise StoreError(NOT_A_URL)
        port = int(match["port"] or PORTS[match["scheme"]])
        if not 0 < port < 2**16:
            raise StoreError(NOT_A_URL)
        if match["host"].startswith("["):
            try:
                IPv6Address(match["host"][1:-1])
            except ValueError:
                raise StoreError("the address has brackets, but no IPv6 address in them") from None
        return cls(match["scheme"], match["host"].strip("[]").lower(), port, match["target"] or "")

    @classmethod
    def folder(cls, text: str) -> "Url":
        """A URL to which a key can be appended."""
        url = cls.parse(text)
        if not PATH.fullmatch(url.target):
            raise StoreError(NOT_A_URL)
        return replace(url, target=url.target.rstrip("/"))

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == PORTS[self.scheme] else f"{host}:{self.port}"

    @property
    def origin(self) -> str:
        return f"{self.scheme}://{self.authority}"

    def __truediv__(self, key: str) -> "Url":
        return replace(self, target=f"{self.target}/{checked(key)}")

    def __str__(self) -> str:
        return self.origin + self.target


@dataclass(frozen=True)
class AccessKey:
    id: str = field(repr=False)
    secret: str = field(repr=False)
    region: str

    def sign(self, method: str, url: Url, body: bytes = b"") -> dict[str, str]:
        """The headers that sign a request. A signature in the URL would show wherever the URL does."""
        request = AWSRequest(method, str(url), data=body)
        S3SigV4Auth(Credentials(self.id, self.secret), "s3", self.region).add_auth(request)
        return dict(request.headers.items())


@dataclass(frozen=True)
class Address:
    root: Url
    key: AccessKey | None = None

    @classmethod
    def parse(cls, text: str) -> "Address":
        if len(text) > MAX_ADDRESS or not TOKEN.fullmatch(text):
            raise StoreError(f"the address is not 1 to {MAX_ADDRESS} printable characters")
        if not (match := SIGNED.fullmatch(text)):
            return cls(Url.folder(text))
        root = Url.folder(("http://" if match["plain"] else "https://") + match["rest"])
        key_id, secret = unquote(match["id"]), unquote(match["secret"])
        if not (root.target and TOKEN.fullmatch(key_id + secret)):
            raise StoreError("the address lacks a bucket, or its key is not printable")
        return cls(root, AccessKey(key_id, secret, match["region"] or usual_region(root.host)))

    def encode(self) -> str:
        root, key = self.root, self.key
        if key is None:
            return str(root)
        scheme = "s3" if root.scheme == "https" else "s3+http"
        login = ":".join(quote(part, safe="+=") for part in (key.id, key.secret))
        region = "" if key.region == usual_region(root.host) else f"?region={key.region}"
        return f"{scheme}://{login}@{root.authority}{root.target}{region}"


def is_r2(host: str) -> bool:
    return host.endswith(".r2.cloudflarestorage.com")


def is_amazon(host: str) -> bool:
    return host.rstrip(".").endswith((".amazonaws.com", ".amazonaws.com.cn", ".api.aws"))


def usual_region(host: str) -> str:
    if match := AMAZON.fullmatch(host):
        return match[1]
    return "auto" if is_r2(host) else "us-east-1"


def checked(key: str) -> str:
    """The key itself. Raises StoreError if it could lead out of its bucket."""
    if not all(map(PART.fullmatch, key.split("/"))):
        raise StoreError(f"{key[:200]!a} names no object in a bucket")
    return key
