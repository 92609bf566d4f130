"""SparseLoCo (arXiv 2508.15706): top-k, 2-bit updates with error feedback, and their exact mean.

Each replica:  e ← βe + Δ;  q = Q(top-k(e));  e ← e − q     `Compressor.compress`
Everyone:      θ ← θ − α·mean(q)                            `apply`
"""

from sparseloco.aggregate import apply
from sparseloco.compressor import Compressor
from sparseloco.errors import NonFiniteError, PayloadError
from sparseloco.hashing import model_hash
from sparseloco.layout import Layout
from sparseloco.optimizer import SparseLoCo
from sparseloco.payload import Payload, decompress
from sparseloco.wire import max_payload_bytes

__all__ = [
    "Compressor",
    "Layout",
    "NonFiniteError",
    "Payload",
    "PayloadError",
    "SparseLoCo",
    "apply",
    "decompress",
    "max_payload_bytes",
    "model_hash",
]
