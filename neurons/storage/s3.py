"""Our own bucket on Amazon S3, Cloudflare R2, MinIO or the like, and reads from anyone's."""

import contextlib
import uuid
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from neurons.common.errors import UserError
from neurons.common.threads import Item, Result, parallel_map
from neurons.storage import StoreError
from neurons.storage.addresses import AccessKey, checked
from neurons.storage.client import CALL_S, CONNECTIONS, Client, Refused
from neurons.storage.deadline import Deadline
from neurons.storage.guard import is_loopback
from neurons.storage.reader import Reader
from neurons.storage.settings import BucketSettings
from neurons.storage.upload import Upload

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

__all__ = ["BucketSettings", "S3Store"]

PAGE_KEYS = 1000


class S3Store:
    """With `local`, addresses may also use http and lead to this machine."""

    def __init__(self, settings: BucketSettings, *, local: bool = False) -> None:
        root = settings.published.root
        if not local and (root.scheme != "https" or is_loopback(root.host)):
            variable = "GAUNTLET_BUCKET_PUBLIC_URL" if settings.public_url else "GAUNTLET_BUCKET_ENDPOINT"
            raise UserError(f"Other nodes read only from public https hosts. Set {variable} to one.")
        self.settings, self.address = settings, settings.published.encode()
        self._client, self._reader = self._connect(settings.write_key), Reader(local=local)

    def write(self, key: str, data: bytes) -> None:
        Upload(self._client, self.settings.name, self._full(key)).send(data)

    def read(self, address: str, key: str, *, limit: int, timeout_s: float, start: int = 0) -> bytes | None:
        return self._reader.read(address, key, limit=limit, timeout_s=timeout_s, start=start)

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return self._reader.map(work, items)

    def sizes(self, prefix: str) -> dict[str, int]:
        folder, sizes = self.settings.folder, dict[str, int]()
        query: dict[str, Any] = {
            "Bucket": self.settings.name,
            "Prefix": folder + prefix,
            "MaxKeys": PAGE_KEYS,
        }

        def next_page(s3: "S3Client") -> str | None:
            page = s3.list_objects_v2(**query)
            sizes.update((row["Key"].removeprefix(folder), row["Size"]) for row in page.get("Contents", ()))
            return page["NextContinuationToken"] if page["IsTruncated"] else None

        while token := self._client.call(f"list {self.settings.name}", next_page):
            query["ContinuationToken"] = token
        return sizes

    def delete(self, keys: Iterable[str]) -> None:
        # One by one: the call for many needs a checksum, and stores disagree on which.
        parallel_map(partial(self._delete, self._client), [self._full(key) for key in keys], CONNECTIONS)

    def published_key_can_write(self) -> bool:
        """Whether a stranger with our address can add or remove an object. Raises StoreError if unsure."""
        probe = f"probe-{uuid.uuid4().hex}"
        present, absent = f"{probe}-present", f"{probe}-absent"
        self.write(present, b"")
        try:
            # The address shows the endpoint, or lets it be guessed, so anyone can also try with no key.
            for key in {self.settings.published.key, None}:
                self._tamper_at_endpoint(key, put=absent, delete=present)
            if self.settings.public_url:
                self._tamper_at_url(put=absent, delete=present)
            # By the effect, not the status: a cache may answer 200 to any method.
            return list(self.sizes(probe)) != [present]
        finally:
            self.delete([present, absent])

    def close(self) -> None:
        self._client.close()
        self._reader.close()

    def _connect(self, key: AccessKey | None) -> Client:
        return Client(self.settings.endpoint_url, self.settings.write_key.region, key)

    def _full(self, key: str) -> str:
        return self.settings.folder + checked(key)

    def _delete(self, client: Client, full_key: str) -> None:
        def request(s3: "S3Client") -> None:
            with contextlib.suppress(s3.exceptions.NoSuchKey):
                s3.delete_object(Bucket=self.settings.name, Key=full_key)

        client.call(f"delete {full_key}", request)

    def _tamper_at_endpoint(self, key: AccessKey | None, *, put: str, delete: str) -> None:
        with contextlib.closing(self._connect(key)) as client:
            with contextlib.suppress(Refused):
                Upload(client, self.settings.name, self._full(put)).send(b"")
            with contextlib.suppress(Refused):
                self._delete(client, self._full(delete))

    def _tamper_at_url(self, *, put: str, delete: str) -> None:
        root = self.settings.published.root
        for method, key in ("PUT", put), ("DELETE", delete):
            deadline = Deadline(CALL_S)
            try:
                deadline.retry(partial(self._reader.web.request, method, root / key, None, deadline, {}))
            except StoreError as error:
                raise StoreError(
                    f"cannot try a write at {root.authority}: {error}. Check GAUNTLET_BUCKET_PUBLIC_URL"
                ) from None
