"""boto3, held to one endpoint and one key, with a deadline on each call and a remedy for each refusal."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import boto3
import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.loaders import Loader
from botocore.parsers import ResponseParserError

from neurons.common.threads import Result
from neurons.storage import StoreError
from neurons.storage.addresses import AccessKey, Url
from neurons.storage.deadline import Deadline, Expired, Transient
from neurons.storage.web import is_transient

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

CALL_S = 20.0
CONNECTIONS = 32
LOADER = Loader()  # shared, since parsing the description of S3 is most of what a client costs
UNREACHABLE = "Check GAUNTLET_BUCKET_ENDPOINT and the network"
WRONG_REGION = "the bucket is in another region. Set GAUNTLET_BUCKET_REGION to its own"
UNKNOWN_KEY = "the key is not known there. Check GAUNTLET_BUCKET_KEY_ID and GAUNTLET_BUCKET_ENDPOINT"
NO_PERMISSION = (
    "the key has no permission. Let GAUNTLET_BUCKET_KEY_ID write, list and delete in GAUNTLET_BUCKET"
)
REMEDIES = {
    "SignatureDoesNotMatch": "the secret is wrong. Check GAUNTLET_BUCKET_SECRET",
    "InvalidAccessKeyId": UNKNOWN_KEY,
    "Unauthorized": UNKNOWN_KEY,
    "NoSuchBucket": "there is no such bucket. Create it, or correct GAUNTLET_BUCKET",
    "InvalidBucketName": "the bucket's name is not valid there. Correct GAUNTLET_BUCKET",
    "AccessDenied": NO_PERMISSION,
    "AllAccessDisabled": NO_PERMISSION,
    "AuthorizationHeaderMalformed": WRONG_REGION,
    "IllegalLocationConstraintException": WRONG_REGION,
    "InvalidRegion": WRONG_REGION,
    "InvalidRegionName": WRONG_REGION,
    "PermanentRedirect": WRONG_REGION,
    "RequestTimeTooSkewed": "this machine's clock is too far off. Set it, for example by NTP",
}
BY_STATUS = {301: WRONG_REGION, 401: UNKNOWN_KEY, 403: NO_PERMISSION}
PASSING_CODES = ("RequestTimeout", "InternalError", "SlowDown", "OperationAborted")


class Refused(StoreError):
    """The store answered, and would answer the same again."""


class Client:
    def __init__(self, endpoint: Url, region: str, key: AccessKey | None) -> None:
        """With no key, its requests are anonymous."""
        self.host = endpoint.authority
        self._s3 = _session().client(
            "s3",
            endpoint_url=str(endpoint),
            region_name=region,
            aws_access_key_id=key.id if key else None,
            aws_secret_access_key=key.secret if key else None,
            verify=os.environ.get("SSL_CERT_FILE") or True,  # as for reads
            config=_config(signed=key is not None),
        )
        self._s3.meta.events.register("before-call.s3", _stay_in_region)

    def call(self, what: str, request: Callable[["S3Client"], Result], extra_s: float = 0) -> Result:
        deadline = Deadline(CALL_S + extra_s)
        try:
            return deadline.retry(lambda: deadline.run(lambda: self._attempt(request)))
        except Expired as error:
            raise StoreError(f"cannot {what} at {self.host}: {error}. {UNREACHABLE}") from None
        except StoreError as error:
            kind = Refused if isinstance(error, Refused) else StoreError
            raise kind(f"cannot {what} at {self.host}: {error}") from None

    def close(self) -> None:
        self._s3.close()

    def _attempt(self, request: Callable[["S3Client"], Result]) -> Result:
        # No cause is kept: a store's own message can quote the key and the signature.
        try:
            return request(self._s3)
        except exceptions.ClientError as error:
            raise _explained(error) from None
        except exceptions.SSLError:
            raise Transient(f"TLS failed, or its certificate is not valid. {UNREACHABLE}") from None
        except (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError):
            raise Transient(f"it cannot be reached. {UNREACHABLE}") from None
        except (exceptions.BotoCoreError, ResponseParserError, KeyError, ValueError):
            raise StoreError("it does not answer as S3 does. Check GAUNTLET_BUCKET_ENDPOINT") from None


def _explained(error: exceptions.ClientError) -> StoreError:
    code = error.response.get("Error", {}).get("Code") or ""
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    answer = f"it answered {status}" + (
        f" ({code})" if code.isascii() and code.isalpha() and len(code) < 48 else ""
    )
    if is_transient(status) or code in PASSING_CODES:
        return Transient(answer)
    unknown = f"{answer}. Check GAUNTLET_BUCKET_ENDPOINT, GAUNTLET_BUCKET and GAUNTLET_BUCKET_KEY_ID"
    return Refused(REMEDIES.get(code) or BY_STATUS.get(status, unknown))


def _session() -> boto3.Session:
    """One that takes nothing from AWS_* variables, profiles or the files in ~/.aws."""
    defaults = botocore.session.Session.SESSION_VARIABLES
    variables = {name: (None, None, default, kind) for name, (_, _, default, kind) in defaults.items()}
    variables |= dict.fromkeys(("config_file", "credentials_file"), (None, None, os.devnull, None))
    session = botocore.session.Session(variables)
    session.register_component("data_loader", LOADER)
    return boto3.Session(botocore_session=session)


def _config(*, signed: bool) -> Config:
    return Config(
        signature_version="s3v4" if signed else UNSIGNED,
        s3={"addressing_style": "path"},
        # Some stores reject the checksums that boto3 adds by default.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        connect_timeout=10,
        read_timeout=60,
        retries={"mode": "standard", "total_max_attempts": 1},  # ours know the deadline
        max_pool_connections=CONNECTIONS,
        proxies={},  # reads can use none, so a node has a direct route
    )


def _stay_in_region(context: dict[str, Any], **_: object) -> None:
    # boto3 would move to the right region by itself, and hide that our published address has the wrong one.
    context.setdefault("s3_redirect", {})["redirected"] = True
