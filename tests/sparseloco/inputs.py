import zlib

import torch
from hypothesis import strategies as st

BACKENDS = ["fused", "reference"]

KINDS = {
    "normal": lambda x: x,
    "ties": lambda x: (x * 2).round(),
    "constant": lambda x: torch.full_like(x, -0.3),
    "zeros": torch.zeros_like,
    "mostly zeros": lambda x: x * (x.abs() > 2.7),
    "zero tiles": lambda x: x * (torch.arange(x.numel()).view(x.shape) // 5000 % 2),
    "heavy tails": lambda x: x**9,
    "subnormal": lambda x: x * 1e-40,
    "near the least level": lambda x: x * 2.0**-65,
    "over the cap": lambda x: x * 1e20,
}

sides = st.sampled_from([1, 2, 63, 64, 65, 128]) | st.integers(0, 150)
shape = st.one_of(
    st.just(()),
    st.tuples(st.integers(0, 9000)),
    st.tuples(sides, sides),
    st.tuples(st.integers(1, 4), st.integers(1, 40), sides),
)
shapes = st.dictionaries(st.sampled_from(["a", "b", "é.c"]), shape, min_size=1)
ks = st.sampled_from([1, 32, 64, 128, 256, 4096]) | st.integers(1, 4096)


def tensors(shapes, seed=0, kind="normal", dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: KINDS[kind](torch.randn(shape, generator=generator)).to(dtype) for name, shape in shapes.items()
    }


def bits(tensors):
    """For exact comparison: tells 0.0 from -0.0."""
    return {name: tensor.detach().float().numpy().tobytes() for name, tensor in tensors.items()}


def with_checksum(data):
    """Mend the checksum, as a miner who alters a payload on purpose would."""
    return bytes(data[:-4]) + zlib.crc32(data[:-4]).to_bytes(4, "little")
