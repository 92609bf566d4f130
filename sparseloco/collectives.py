"""Bytes and values between ranks, as plain tensors: torch's collectives for objects would unpickle them."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

# None is the default group if there is one. "alone" is this process by itself, even then.
Group: TypeAlias = "dist.ProcessGroup | Literal['alone'] | None"
Device: TypeAlias = torch.device | str


def place(group: Group) -> tuple[int, int]:
    """This process's rank in the group, and the group's size."""
    if group == "alone" or (group is None and not (dist.is_available() and dist.is_initialized())):
        return 0, 1
    if dist.get_rank(group) < 0:
        raise ValueError("this process is not in the process group that it was given")
    return dist.get_rank(group), dist.get_world_size(group)


def all_gather_bytes(data: bytes, group: Group = None, device: Device = "cpu") -> list[bytes]:
    """Every rank's bytes, in the order of the ranks. Their lengths may differ."""
    _, size = place(group)
    if size == 1:
        return [bytes(data)]

    def gather(mine: Tensor) -> list[Tensor]:
        everyone = [torch.empty_like(mine) for _ in range(size)]
        dist.all_gather(everyone, mine, group)
        return everyone

    lengths = torch.cat(gather(torch.tensor([len(data)], device=device))).tolist()
    if not any(lengths):
        return [b""] * size
    padded = gather(_tensor(data, max(lengths), device))
    return [row[:length].cpu().numpy().tobytes() for row, length in zip(padded, lengths, strict=True)]


def broadcast_bytes(data: bytes | None, src: int = 0, group: Group = None, device: Device = "cpu") -> bytes:
    """The bytes of `src`, which is a rank within the group. The others' `data` is not read."""
    rank, size = place(group)
    if src not in range(size):
        raise ValueError(f"src is {src}; choose a rank of the group, from 0 to {size - 1}")
    mine = (data or b"") if rank == src else b""
    # The source reports its own mistake, or the others would wait for it.
    length = torch.tensor([-1 if data is None else len(mine)], device=device)
    broadcast(length, src, group)
    if length < 0:
        raise ValueError(f"rank {src} is the source, but its data is None")
    if size == 1 or length == 0:
        return bytes(mine)
    buffer = _tensor(mine, int(length), device)
    broadcast(buffer, src, group)
    return buffer.cpu().numpy().tobytes()


def broadcast(tensor: Tensor, src: int, group: Group) -> None:
    if group != "alone" and place(group)[1] > 1:
        dist.broadcast(tensor, group=group, group_src=src)


def all_to_all(
    outgoing: Sequence[Sequence[Tensor]], incoming: Sequence[Sequence[int]], group: Group, device: Device
) -> list[Sequence[Tensor]]:
    """Send each rank its list of flat fp32 tensors, and receive from each a list with these sizes."""
    sent = torch.cat(
        [torch.empty(0, dtype=torch.float32, device=device), *(t for ts in outgoing for t in ts)]
    )
    totals = [sum(sizes) for sizes in incoming]
    received = sent.new_empty(sum(totals))
    if place(group)[1] > 1:
        dist.all_to_all_single(received, sent, totals, [sum(map(len, ts)) for ts in outgoing], group)
    return [
        part.split(list(sizes)) if sizes else ()
        for part, sizes in zip(received.split(totals), incoming, strict=True)
    ]


def _tensor(data: bytes, length: int, device: Device) -> Tensor:
    padded = np.zeros(length, np.uint8)
    padded[: len(data)] = np.frombuffer(data, np.uint8)
    return torch.from_numpy(padded).to(device)
