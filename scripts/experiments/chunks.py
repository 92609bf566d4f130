"""Top-k in plain torch, for DeMo and for the ablations that the wire format cannot express.

Shapes: N chunks of C values, K of them kept. A matrix's sides must be multiples of the chunk's.
"""

import math
from functools import cache

import torch
from torch import Tensor

from sparseloco.layout import kept

LLOYD_ROUNDS = 32


def cut(tensor: Tensor, side: int | None) -> Tensor:
    """N × side × side. A vector, or a matrix without a side, is one chunk."""
    if side is None or tensor.ndim == 1:
        return tensor.reshape(1, -1, tensor.shape[-1])
    return tensor.reshape(len(tensor) // side, side, -1, side).transpose(1, 2).reshape(-1, side, side)


def join(chunks: Tensor, shape: tuple[int, ...]) -> Tensor:
    return chunks.reshape(-1, shape[-1] // chunks.shape[2], *chunks.shape[1:]).transpose(1, 2).reshape(shape)


@cache
def _cosines(size: int, device: torch.device) -> Tensor:
    place = torch.arange(size, dtype=torch.float64)
    basis = torch.cos(math.pi * (place + 0.5) * place[:, None] / size)
    return torch.nn.functional.normalize(basis).to(device, torch.float32)


def dct(chunks: Tensor, inverse: bool = False) -> Tensor:
    """The orthonormal DCT-II over the last two dimensions."""
    down, across = (_cosines(size, chunks.device) for size in chunks.shape[-2:])
    return down.T @ chunks @ across if inverse else down @ chunks @ across.T


def quantize(values: Tensor, bits: int) -> Tensor:
    """A sign, and magnitudes fitted by Lloyd's method. At 2 bits that is what the wire has."""
    if bits == 32:
        return values
    sizes = values.abs().flatten()
    count = 2 ** (bits - 1)
    levels = sizes.sort().values[(2 * torch.arange(count) + 1) * len(sizes) // (2 * count)]
    for _ in range(LLOYD_ROUNDS):
        codes = torch.bucketize(sizes, (levels[1:] + levels[:-1]) / 2)
        users = codes.bincount(minlength=count)
        levels = torch.where(users > 0, codes.bincount(sizes, count) / users.clamp(min=1), levels)
    return values.sign() * levels[codes].view_as(values)


def sparsify(
    tensor: Tensor, k: int, bits: int, side: int | None, random: torch.Generator | None = None
) -> tuple[Tensor, float]:
    """What arrives, and its bytes. Random positions are free, as a seed gives them."""
    chunks = cut(tensor, side)
    chunks_NC = chunks.flatten(1)
    size = chunks_NC.shape[1]
    merit_NC = chunks_NC.abs() if random is None else torch.rand(chunks_NC.shape, generator=random)
    index_NK = merit_NC.to(tensor.device).topk(kept(k, size), sorted=False).indices
    sent_NC = torch.zeros_like(chunks_NC).scatter(1, index_NK, quantize(chunks_NC.gather(1, index_NK), bits))
    positions = position_bits(size, index_NK.shape[1]) * len(index_NK) if random is None else 0.0
    return join(sent_NC.view_as(chunks), tuple(tensor.shape)), (bits * index_NK.numel() + positions) / 8


def position_bits(size: int, count: int) -> float:
    """What an ideal code spends on `count` uniform positions among `size`."""
    return (math.lgamma(size + 1) - math.lgamma(count + 1) - math.lgamma(size - count + 1)) / math.log(2)
