"""Our own bucket on Amazon S3, Cloudflare R2, MinIO or the like, and reads from anyone's."""

import contextlib
import uuid
from collections.abc import Iterable
from functools import partial

from neurons.common.errors import UserError
from neurons.common.threads import parallel_map
from neurons.storage import StoreError
from neurons.storage.addresses import AccessKey, checked
from neurons.storage.deadline import Deadline
from neurons.storage.http_store import HttpStore
from neurons.storage.s3_client import CONNECTIONS, REQUEST_S, BucketClient, Refused
from neurons.storage.settings import BucketSettings
from neurons.storage.ssrf import is_loopback


class S3Store(HttpStore):
    """A store that reads any bucket, and also has one of its own. Several threads may use it at once."""

    def __init__(self, settings: BucketSettings, *, local: bool = False) -> None:
        root = settings.published.root
        if not local and (root.scheme != "https" or is_loopback(root.host)):
            variable = "GAUNTLET_BUCKET_PUBLIC_URL" if settings.public_url else "GAUNTLET_BUCKET_ENDPOINT"
            raise UserError(f"Other nodes read only from public https hosts. Set {variable} to one.")
        super().__init__(local=local)
        self.settings = settings
        self.address = settings.published.encode()
        self._client = BucketClient(settings, settings.write_key)

    def write(self, key: str, data: bytes) -> None:
        self._client.write(key, data)

    def sizes(self, prefix: str) -> dict[str, int]:
        return self._client.sizes(prefix)

    def delete(self, keys: Iterable[str]) -> None:
        # Each key gets a request, because the call for many needs a checksum and stores disagree on which.
        parallel_map(self._client.delete, [checked(key) for key in keys], CONNECTIONS)

    def published_key_can_write(self) -> bool:
        """Whether a stranger with our address can add or remove an object. Raises StoreError if unsure."""
        prefix = f"probe-{uuid.uuid4().hex}"
        present = f"{prefix}-present"
        absent = f"{prefix}-absent"
        self.write(present, b"")
        try:
            # The address shows the endpoint, or lets it be guessed, so anyone can also try with no key.
            for key in {self.settings.published.key, None}:
                self._tamper_at_endpoint(key, put=absent, delete=present)
            if self.settings.public_url:
                self._tamper_at_url(put=absent, delete=present)
            # We judge by the effect, because a cache may answer 200 to any method.
            return list(self.sizes(prefix)) != [present]
        finally:
            self.delete([present, absent])

    def close(self) -> None:
        self._client.close()
        super().close()

    def _tamper_at_endpoint(self, key: AccessKey | None, *, put: str, delete: str) -> None:
        with contextlib.closing(BucketClient(self.settings, key)) as client:
            with contextlib.suppress(Refused):
                client.write(put, b"")
            with contextlib.suppress(Refused):
                client.delete(delete)

    def _tamper_at_url(self, *, put: str, delete: str) -> None:
        root = self.settings.published.root
        for method, key in ("PUT", put), ("DELETE", delete):
            deadline = Deadline(REQUEST_S)
            try:
                deadline.retry(partial(self.http.request, method, root / key, None, deadline, {}))
            except StoreError as error:
                raise StoreError(
                    f"cannot try a write at {root.authority}: {error}. Check GAUNTLET_BUCKET_PUBLIC_URL"
                ) from None
