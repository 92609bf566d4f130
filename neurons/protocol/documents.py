"""Versioned JSON documents, their digests, and hotkey signatures on them."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

from bittensor.sp_core import CRYPTO_ED25519, CRYPTO_SR25519, verify
from pydantic import ValidationError

from gauntlet.evidence import Frozen


class FormatError(ValueError):
    """Bytes that are not the document that they should be."""


class NewerFormat(FormatError):
    """A later release wrote it."""


class Signer(Protocol):
    """A hotkey: the SDK's Keypair."""

    @property
    def ss58_address(self) -> str: ...
    def sign(self, message: bytes, /) -> bytes: ...


def sha256(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def canonical(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


class Document(Frozen):
    """Its JSON also holds `kind` and `version`, so that no document can pass for another."""

    KIND: ClassVar[str]
    VERSION: ClassVar[int] = 1  # that is written; every earlier one is read
    MAX_BYTES: ClassVar[int]

    def body(self) -> dict[str, Any]:
        return {"kind": self.KIND, "version": self.VERSION, **self.model_dump(mode="json")}

    def encode(self) -> bytes:
        return canonical(self.body())

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return cls.from_body(_parse(data, cls))

    @classmethod
    def from_body(cls, body: dict[str, Any]) -> Self:
        fields = dict(body)
        if fields.pop("kind", None) != cls.KIND:
            raise FormatError(f"it is not a {cls.KIND}")
        if (version := fields.pop("version", None)) not in range(1, cls.VERSION + 1):
            fault = NewerFormat if isinstance(version, int) and version > cls.VERSION else FormatError
            raise fault(f"{cls.KIND} format {version!a:.20} is unknown; this release reads {cls.VERSION}")
        try:
            return cls.model_validate_json(json.dumps(fields))
        except ValidationError as error:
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
    return Signed(doc, digest, canonical({"body": body, "signature": key.sign(_message(digest)).hex()}))


def read_signed(kind: type[D], data: bytes) -> Signed[D]:
    match _parse(data, kind):
        case {"body": dict(body), "signature": str(signature), **others} if not others:
            doc = kind.from_body(body)
            digest = sha256(canonical(body))
        case _:
            raise FormatError(f"it is not a signed {kind.KIND}")
    if not _verified(_message(digest), signature, doc.signer):
        raise FormatError(f"the {kind.KIND} does not carry the signature of {doc.signer}")
    return Signed(doc, digest, data)


def _message(digest: str) -> bytes:
    return b"gauntlet:" + digest.encode()


def _verified(message: bytes, signature: str, hotkey: str) -> bool:
    if not re.fullmatch("[0-9a-f]{128}", signature):
        return False
    try:
        # An address does not tell its scheme.
        return any(
            verify(message, bytes.fromhex(signature), hotkey, s) for s in (CRYPTO_SR25519, CRYPTO_ED25519)
        )
    except ValueError:  # not an address
        return False


def _parse(data: bytes, kind: type[Document]) -> dict[str, Any]:
    if len(data) > kind.MAX_BYTES:
        raise FormatError(f"a {kind.KIND} has at most {kind.MAX_BYTES} bytes")
    try:
        value = json.loads(data, object_pairs_hook=_without_repeats)
        canonical(value)  # refuses NaN and infinity, however they were spelled
    except (ValueError, RecursionError) as error:
        raise FormatError(f"the {kind.KIND} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise FormatError(f"it is not a {kind.KIND}")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers differ on a repeated key, so one signed file could tell two stories."""
    if len(value := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return value
