"""One digest for a whole model, so that replicas can check that they agree bit for bit."""

import hashlib
from collections.abc import Mapping

from torch import Tensor

from sparseloco import backends, threads
from sparseloco.layout import Layout


def model_hash(params: Mapping[str, Tensor]) -> str:
    """SHA-256 of the layout's digest and each segment's SHA-256, taken over little-endian fp32."""
    layout = Layout.of(params)
    flat = {name: param.detach().reshape(-1) for name, param in params.items()}

    def digest(number: int) -> bytes:
        values = layout.segments[number].of(flat).float().cpu().contiguous().numpy()
        return hashlib.sha256(values.astype("<f4", copy=False).data).digest()

    device = next((param.device for param in params.values() if not param.is_cpu), backends.CPU)
    return hashlib.sha256(layout.digest + b"".join(threads.each_segment(digest, layout, device))).hexdigest()
