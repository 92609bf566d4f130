"""Versioned JSON documents, their digests, and hotkey signatures on them."""

import hashlib
import json
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

from bittensor.sp_core import CRYPTO_ED25519, CRYPTO_SR25519, verify
from pydantic import ValidationError
from pydantic_core import from_json

from gauntlet.schema import Frozen
from neurons.common.errors import FormatError, NewerFormat
from neurons.protocol import json_limits

LABELS = ("kind", "version")
LISTED_FAULTS = 1000  # pydantic describes all of its errors or none
_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False, check_circular=False)


class Signer(Protocol):
    """A hotkey: the SDK's Keypair."""

    @property
    def ss58_address(self) -> str: ...
    def sign(self, message: bytes, /) -> bytes: ...


def sha256(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def canonical(value: object) -> bytes:
    return _CANONICAL.encode(value).encode()


class Document(Frozen):
    """Its JSON also holds `kind` and `version`, so that no document can pass for another."""

    KIND: ClassVar[str]
    VERSION: ClassVar[int] = 1  # the latest; every earlier one is read
    MAX_BYTES: ClassVar[int]
    # Parsed, each takes many times its bytes. A kind that strangers write, and may be large, sets less.
    MAX_VALUES: ClassVar[int] = 2**22
    MAX_CONTAINERS: ClassVar[int] = 2**20

    def body(self) -> dict[str, Any]:
        return {"kind": self.KIND, "version": self.VERSION, **self.model_dump(mode="json")}

    def encode(self) -> bytes:
        return canonical(self.body())

    @classmethod
    def decode(cls, data: bytes) -> Self:
        _require_within_limits(data, cls)
        return cls.from_body(_parse(data, cls))

    @classmethod
    def from_body(cls, body: dict[str, Any]) -> Self:
        return cls._from_fields(_labels(body), _fields(body))

    @classmethod
    def _from_fields(cls, labels: dict[str, Any], fields: bytes) -> Self:
        if labels["kind"] != cls.KIND:
            raise FormatError(f"it is not a {cls.KIND}")
        if type(version := labels["version"]) is not int or not 1 <= version <= cls.VERSION:
            fault = NewerFormat if type(version) is int and version > cls.VERSION else FormatError
            raise fault(f"{cls.KIND} format {version!a:.20} is unknown; this release reads {cls.VERSION}")
        try:
            return cls.model_validate_json(fields, by_name=False)
        except ValidationError as error:
            if error.error_count() > LISTED_FAULTS:
                raise FormatError(f"the {cls.KIND} is not valid in {error.error_count()} places") from None
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise FormatError(
                f"the {cls.KIND} is not valid at {place!a:.80}: {first['msg']!a:.160}"
            ) from error


class Signable(Document):
    @property
    def signer(self) -> str:
        """The hotkey that must have signed."""
        raise NotImplementedError


D = TypeVar("D", bound=Signable)


@dataclass(frozen=True)
class Signed(Generic[D]):
    """A document whose signature holds.

    The digest is that of the body as it was written, so a field that a later release adds cannot change
    it. It leaves out the signature, which differs each time that the same bytes are signed.
    """

    doc: D
    digest: str
    data: bytes


def sign(doc: D, key: Signer) -> Signed[D]:
    body = doc.body()
    digest = sha256(canonical(body))
    return Signed(doc, digest, canonical({"body": body, "signature": signature_of(digest, key)}))


def signature_of(digest: str, key: Signer) -> str:
    return key.sign(_message(digest)).hex()


@dataclass(frozen=True)
class Envelope:
    """A signed document that is well formed and digested, but not yet validated or verified."""

    labels: dict[str, Any]
    fields: bytes  # the rest of the body, as JSON
    digest: str
    signature: str
    data: bytes

    def open(self, kind: type[D]) -> Signed[D]:
        doc = kind._from_fields(self.labels, self.fields)
        if not is_signed(self.digest, self.signature, doc.signer):
            raise FormatError(f"the {kind.KIND} does not carry the signature of {doc.signer}")
        return Signed(doc, self.digest, self.data)


def read_signed(kind: type[D], data: bytes) -> Signed[D]:
    return read_envelope(kind, data).open(kind)


def read_envelope(kind: type[Signable], data: bytes) -> Envelope:
    _require_within_limits(data, kind)
    if envelope := _canonical_envelope(data):
        return envelope
    match _parse(data, kind):
        case {"body": dict(body), "signature": str(signature), **others} if not others:
            return Envelope(_labels(body), _fields(body), sha256(canonical(body)), signature, data)
    raise FormatError(f"it is not a signed {kind.KIND}")


def _canonical_envelope(data: bytes) -> Envelope | None:
    """A third of the work, for bytes that are just as `sign` wrote them.

    Bytes that equal their own canonical form have no repeated key and no NaN, and all parsers agree on them.
    """
    try:
        match from_json(data):
            case {"body": dict(body), "signature": str(signature)}:
                members = {key: canonical(key) + b":" + canonical(body[key]) for key in sorted(body)}
            case _:
                return None
    except ValueError:
        return None
    text = b"{%b}" % b",".join(members.values())
    if data != b'{"body":%b,"signature":%b}' % (text, canonical(signature)):
        return None
    fields = b"{%b}" % b",".join(member for key, member in members.items() if key not in LABELS)
    return Envelope(_labels(body), fields, sha256(text), signature, data)


def _labels(body: dict[str, Any]) -> dict[str, Any]:
    return {key: body.get(key) for key in LABELS}


def _fields(body: dict[str, Any]) -> bytes:
    return json.dumps({key: value for key, value in body.items() if key not in LABELS}).encode()


def _message(digest: str) -> bytes:
    return b"gauntlet:" + digest.encode()


@lru_cache(maxsize=1024)  # certificates and catalogs are read again in every window
def is_signed(digest: str, signature: str, hotkey: str) -> bool:
    if not re.fullmatch("[0-9a-f]{128}", signature):
        return False
    try:
        # An address does not tell its scheme.
        return any(
            verify(_message(digest), bytes.fromhex(signature), hotkey, s)
            for s in (CRYPTO_SR25519, CRYPTO_ED25519)
        )
    except ValueError:  # not an address
        return False


def _require_within_limits(data: bytes, kind: type[Document]) -> None:
    if len(data) > kind.MAX_BYTES:
        raise FormatError(f"a {kind.KIND} has at most {kind.MAX_BYTES} bytes")
    if fault := json_limits.excess(data, kind.MAX_VALUES, kind.MAX_CONTAINERS):
        raise FormatError(f"the {kind.KIND} is not valid JSON within our limits: {fault}")


def _parse(data: bytes, kind: type[Document]) -> dict[str, Any]:
    try:
        value = json.loads(data, object_pairs_hook=_without_repeats)
        canonical(value)  # refuses NaN and infinity, however they were spelled
    except ValueError as error:
        raise FormatError(f"the {kind.KIND} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise FormatError(f"it is not a {kind.KIND}")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers differ on a repeated key, so one signed file could tell two stories."""
    if len(value := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return value
