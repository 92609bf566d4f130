"""Writing one object: in one request, or in parts that become visible only together."""

import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from neurons.common.threads import parallel_map
from neurons.storage import StoreError
from neurons.storage.client import Client

if TYPE_CHECKING:
    from mypy_boto3_s3.type_defs import CompletedPartTypeDef

MULTIPART_ABOVE = 16 * 2**20
PART_BYTES = 8 * 2**20
MAX_PARTS = 10_000
LANES = 8
SLOWEST_BYTES_PER_S = 32 * 2**10  # in one lane
ASSEMBLY_S = 300.0


@dataclass(frozen=True)
class Upload:
    client: Client
    bucket: str
    key: str

    def send(self, data: bytes) -> None:
        # These get overwritten, and a cache in front of the bucket would go on serving the old one.
        changing = self.key.endswith(".json") or self.key.rpartition("/")[2] == "canary"
        options: dict[str, Any] = self._place | ({"CacheControl": "no-cache"} if changing else {})
        if len(data) <= MULTIPART_ABOVE:
            extra_s = len(data) / SLOWEST_BYTES_PER_S
            self.client.call(self._what, lambda s3: s3.put_object(Body=data, **options), extra_s)
            return
        upload_id = self.client.call(self._what, lambda s3: s3.create_multipart_upload(**options)["UploadId"])
        self._send_parts(data, self._place | {"UploadId": upload_id})

    @property
    def _place(self) -> dict[str, Any]:
        return {"Bucket": self.bucket, "Key": self.key}

    @property
    def _what(self) -> str:
        return f"write {self.key}"

    def _send_parts(self, data: bytes, upload: dict[str, Any]) -> None:
        size = max(PART_BYTES, -(-len(data) // MAX_PARTS))  # R2 wants all but the last alike

        def send(start: int) -> "CompletedPartTypeDef":
            number, body = start // size + 1, data[start : start + size]
            etag = self.client.call(
                self._what,
                lambda s3: s3.upload_part(PartNumber=number, Body=body, **upload)["ETag"],
                size / SLOWEST_BYTES_PER_S,
            )
            return {"PartNumber": number, "ETag": etag}

        try:
            parts = parallel_map(send, range(0, len(data), size), LANES)
            self.client.call(
                self._what,
                lambda s3: s3.complete_multipart_upload(MultipartUpload={"Parts": parts}, **upload),
                ASSEMBLY_S,
            )
        except BaseException:
            with contextlib.suppress(StoreError):  # parts are billed until they are dropped
                self.client.call(self._what, lambda s3: s3.abort_multipart_upload(**upload))
            raise
