"""Versioned JSON documents, their digests, and hotkey signatures on them."""

import hashlib
import json
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

from bittensor.sp_core import CRYPTO_ED25519, CRYPTO_SR25519, verify
from pydantic import ValidationError

from gauntlet.schema import Frozen
from neurons.common.errors import FormatError, NewerFormat
from neurons.protocol import json_limits

LABELS = ("kind", "version")
LISTED_FAULTS = 1000  # Beyond this many, none is described: pydantic describes all its errors at once.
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
    """A JSON object with a schema. It also holds `kind` and `version`, so that none can pass for another."""

    KIND: ClassVar[str]
    VERSION: ClassVar[int] = 1  # the latest; every earlier one is read
    MAX_BYTES: ClassVar[int]
    # A parsed value takes many times its bytes, so a large kind that strangers write sets lower limits.
    MAX_VALUES: ClassVar[int] = 2**22
    MAX_CONTAINERS: ClassVar[int] = 2**20

    def body(self) -> dict[str, Any]:
        return {"kind": self.KIND, "version": self.VERSION, **self.model_dump(mode="json")}

    def encode(self) -> bytes:
        return canonical(self.body())

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return cls.from_body(_parse(data, cls))

    @classmethod
    def from_body(cls, body: dict[str, Any]) -> Self:
        if body.get("kind") != cls.KIND:
            raise FormatError(f"it is not a {cls.KIND}")
        version = body.get("version")
        if type(version) is not int or not 1 <= version <= cls.VERSION:
            fault = NewerFormat if type(version) is int and version > cls.VERSION else FormatError
            raise fault(f"{cls.KIND} format {version!a:.20} is unknown; this release reads {cls.VERSION}")
        fields = {key: value for key, value in body.items() if key not in LABELS}
        try:
            # Strict validation takes a list for a tuple, or a string for an enum, only in JSON text.
            return cls.model_validate_json(json.dumps(fields), by_name=False)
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


def read_signed(kind: type[D], data: bytes) -> Signed[D]:
    """Parse and validate a signed document, and verify its signature. Raises FormatError."""
    match _parse(data, kind):
        case {"body": dict(body), "signature": str(signature), **others} if not others:
            doc = kind.from_body(body)
            digest = sha256(canonical(body))
            if not is_signed(digest, signature, doc.signer):
                raise FormatError(f"the {kind.KIND} does not carry the signature of {doc.signer}")
            return Signed(doc, digest, data)
    raise FormatError(f"it is not a signed {kind.KIND}")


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


def _parse(data: bytes, kind: type[Document]) -> dict[str, Any]:
    """A document is a JSON object in UTF-8. An editor may have added a byte order mark."""
    if len(data) > kind.MAX_BYTES:
        raise FormatError(f"a {kind.KIND} has at most {kind.MAX_BYTES} bytes")
    if fault := json_limits.excess(data, kind.MAX_VALUES, kind.MAX_CONTAINERS):
        raise FormatError(f"the {kind.KIND} is not valid JSON within our limits: {fault}")
    try:
        value = json.loads(data.decode("utf-8-sig"), object_pairs_hook=_without_repeats)
        canonical(value)  # refuses NaN and infinity, however they were spelled
    except ValueError as error:
        raise FormatError(f"the {kind.KIND} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise FormatError(f"it is not a {kind.KIND}")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers differ on a repeated key, so two readers could see different values under one signature."""
    if len(value := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return value
