"""Our own bucket through boto3, with a deadline on each request and a remedy for each refusal.

The retries are `Deadline`'s. botocore's would go on after the deadline, and so could replace a newer object.
"""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from concurrent import futures
from functools import partial
from typing import Any

import boto3
import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.loaders import Loader
from botocore.parsers import ResponseParserError
from s3transfer.futures import BaseExecutor
from s3transfer.manager import TransferConfig, TransferManager

from neurons.common import threads
from neurons.storage import StoreError
from neurons.storage.addresses import AccessKey, checked
from neurons.storage.deadline import Deadline, DeadlineExceeded, TransientError, is_transient
from neurons.storage.settings import BucketSettings

REQUEST_S = 20.0
SLOWEST_BYTES_PER_S = 32 * 2**10  # on one connection
ABORT_S = 5.0  # how long a node that stops waits for its upload to be aborted
CONNECTIONS = 32
PAGE_KEYS = 1000
TRANSFERS = TransferConfig(
    multipart_threshold=16 * 2**20 + 1, multipart_chunksize=8 * 2**20, max_in_memory_upload_chunks=8
)
# Every operation that we, the paginator or the transfer manager call, with the time that it gets in addition.
EXTRA_S = {
    "put_object": 0,
    "delete_object": 0,
    "list_objects_v2": 0,
    "create_multipart_upload": 0,
    "upload_part": 0,
    "complete_multipart_upload": 300,
    "abort_multipart_upload": 0,
}
LOADER = Loader()  # It is shared, since parsing the description of S3 is most of what a client costs.

NOT_S3 = "it does not answer as S3 does. Check GAUNTLET_BUCKET_ENDPOINT"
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
TRANSIENT_CODES = ("RequestTimeout", "InternalError", "SlowDown", "OperationAborted")


class Refused(StoreError):
    """The store answered, and would answer the same again."""


class _NoSuchKey(Refused):
    """Some stores answer this to the deletion of an object that is absent."""


class BucketClient:
    """The objects under our prefix, as one access key sees them. With no key, requests are anonymous."""

    def __init__(self, settings: BucketSettings, key: AccessKey | None) -> None:
        self._settings = settings
        self._s3 = _session().client(
            "s3",
            endpoint_url=str(settings.endpoint_url),
            region_name=settings.write_key.region,
            aws_access_key_id=key.id if key else None,
            aws_secret_access_key=key.secret if key else None,
            verify=os.environ.get("SSL_CERT_FILE") or True,  # Reads trust the same authorities.
            config=_config(signed=key is not None),
        )
        self._s3.meta.events.register("before-call.s3", _stay_in_region)
        # The client's own methods are wrapped, so that each page and each part has a deadline and retries.
        for name, extra_s in EXTRA_S.items():
            setattr(self._s3, name, partial(_request, getattr(self._s3, name), extra_s))

    def write(self, key: str, data: bytes) -> None:
        full_key = self._settings.folder + checked(key)
        # These objects get overwritten, and a cache in front of the bucket would go on serving the old one.
        changes = key.endswith(".json") or key.rpartition("/")[2] == "canary"
        options = {"CacheControl": "no-cache"} if changes else {}
        manager = TransferManager(self._s3, TRANSFERS, executor_cls=_DaemonExecutor)
        upload = manager.upload(io.BytesIO(data), self._settings.name, full_key, options)
        outcome = threads.in_background(upload.result)
        try:
            with self._explaining(f"write {full_key}"):
                threads.wait(outcome)
        finally:
            if not outcome.done():  # The node is stopping, and parts are billed until they are aborted.
                upload.cancel()
                futures.wait([outcome], ABORT_S)

    def sizes(self, prefix: str) -> dict[str, int]:
        folder = self._settings.folder
        pages = self._s3.get_paginator("list_objects_v2").paginate(
            Bucket=self._settings.name, Prefix=folder + prefix, PaginationConfig={"PageSize": PAGE_KEYS}
        )
        sizes = {}
        with self._explaining(f"list {self._settings.name}"):
            for page in pages:
                if page["IsTruncated"] and not page["NextContinuationToken"]:
                    raise StoreError(NOT_S3)  # The paginator would take this page for the last.
                for row in page.get("Contents", ()):
                    sizes[row["Key"].removeprefix(folder)] = row["Size"]
        return sizes

    def delete(self, key: str) -> None:
        full_key = self._settings.folder + checked(key)
        with self._explaining(f"delete {full_key}"), contextlib.suppress(_NoSuchKey):
            self._s3.delete_object(Bucket=self._settings.name, Key=full_key)

    def close(self) -> None:
        self._s3.close()

    @contextlib.contextmanager
    def _explaining(self, what: str) -> Iterator[None]:
        failed = f"cannot {what} at {self._settings.endpoint_url.authority}"
        try:
            yield
        except DeadlineExceeded as error:
            raise StoreError(f"{failed}: {error}. {UNREACHABLE}") from None
        except Refused as error:
            raise Refused(f"{failed}: {error}") from None
        except StoreError as error:
            raise StoreError(f"{failed}: {error}") from None
        except (KeyError, exceptions.PaginationError):
            raise StoreError(f"{failed}: {NOT_S3}") from None


class _DaemonExecutor(BaseExecutor):
    """The threads of `upload_fileobj` would keep a stopped node alive for as long as a request hangs."""

    def submit(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return threads.in_background(partial(fn, *args, **kwargs))

    def shutdown(self, wait: bool = True) -> None:
        pass


def _request(operation: Callable[..., Any], extra_s: float, **params: Any) -> Any:
    if "Body" in params:  # A stream could be sent only once.
        params["Body"] = params["Body"].read()
        extra_s += len(params["Body"]) / SLOWEST_BYTES_PER_S
    deadline = Deadline(REQUEST_S + extra_s)
    return deadline.retry(lambda: deadline.run(lambda: _attempt(operation, params)))


def _attempt(operation: Callable[..., Any], params: dict[str, Any]) -> Any:
    # The cause is dropped, because a store's own message can quote the key and the signature.
    try:
        return operation(**params)
    except exceptions.ClientError as error:
        raise _explained(error) from None
    except exceptions.SSLError:
        raise TransientError(f"TLS failed, or its certificate is not valid. {UNREACHABLE}") from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError):
        raise TransientError(f"it cannot be reached. {UNREACHABLE}") from None
    except (exceptions.BotoCoreError, ResponseParserError, ValueError):
        raise StoreError(NOT_S3) from None


def _explained(error: exceptions.ClientError) -> StoreError:
    code = error.response.get("Error", {}).get("Code") or ""
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    answer = f"it answered {status}"
    if code.isascii() and code.isalpha() and len(code) < 48:
        answer += f" ({code})"
    if code == "NoSuchKey":
        return _NoSuchKey(answer)
    if is_transient(status) or code in TRANSIENT_CODES:
        return TransientError(answer)
    unknown = f"{answer}. Check GAUNTLET_BUCKET_ENDPOINT, GAUNTLET_BUCKET and GAUNTLET_BUCKET_KEY_ID"
    return Refused(REMEDIES.get(code) or BY_STATUS.get(status, unknown))


def _session() -> boto3.Session:
    """A session that takes nothing from AWS_* variables, profiles or the files in ~/.aws."""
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
        retries={"mode": "standard", "total_max_attempts": 1},
        max_pool_connections=CONNECTIONS,
        proxies={},  # Reads cannot use a proxy, so every node has a direct route.
    )


def _stay_in_region(context: dict[str, Any], **_: object) -> None:
    # boto3 would move to the right region by itself, and hide that our published address has the wrong one.
    context.setdefault("s3_redirect", {})["redirected"] = True
