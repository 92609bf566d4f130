"""A store that reads other nodes' buckets over HTTP, and has none of its own."""

from collections.abc import Callable, Sequence

from neurons.common.threads import Item, Result, parallel_map
from neurons.storage import ReadOnly, StoreError, ssrf
from neurons.storage.addresses import Address
from neurons.storage.deadline import Deadline
from neurons.storage.download import RangedDownload
from neurons.storage.http_client import HttpClient


class HttpStore(ReadOnly):
    """With `local`, addresses may also use http and lead to this machine."""

    address = ""

    def __init__(self, *, local: bool = False, resolve: ssrf.Resolver = ssrf.system_resolver) -> None:
        self.http = HttpClient(local=local, resolve=resolve)

    def read(self, address: str, key: str, *, limit: int, timeout_s: float, start: int = 0) -> bytes | None:
        bucket = Address.parse(address)
        download = RangedDownload(self.http, bucket.root / key, bucket.key, Deadline(timeout_s))
        try:
            return download.read(start, start + limit)
        except StoreError as error:
            raise StoreError(f"cannot read from {bucket.root.authority}: {error}") from None

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return parallel_map(work, items)

    def close(self) -> None:
        self.http.close()
