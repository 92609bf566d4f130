"""Setting up torch's process group, and taking it down."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from neurons.common.errors import Outage
from neurons.common.signals import SIGNALS
from neurons.training import gpus
from neurons.training.distributed.rank_group import ALONE, RankGroup
from neurons.training.distributed.rendezvous import first_line, rendezvous
from neurons.training.ranks import Ranks

CALL_TIMEOUT = timedelta(minutes=10)  # for a rank that is alive but stuck within a call


@contextmanager
def join(ranks: Ranks, device: str) -> Iterator[RankGroup]:
    """Every rank but the first must call `serve` within the block. That returns when rank 0 leaves it."""
    if ranks.size == 1:
        yield ALONE
        return
    _init_process_group(ranks, device)
    group = RankGroup(ranks.rank, ranks.size, device)
    if ranks.rank > 0:  # Rank 0 stops the others, once they have saved their state.
        for number in SIGNALS:
            signal.signal(number, signal.SIG_IGN)
    try:
        yield group
    finally:
        if ranks.rank == 0:
            group.shutdown()
    dist.destroy_process_group()


def _init_process_group(ranks: Ranks, device: str) -> None:
    if device != "cpu":
        torch.cuda.set_device(device)
        gpus.try_out(device)
    backend = "gloo" if device == "cpu" else "nccl"
    dist.init_process_group(
        backend, store=rendezvous(ranks), rank=ranks.rank, world_size=ranks.size, timeout=CALL_TIMEOUT
    )
    try:
        dist.all_reduce(torch.zeros(1, device=device))  # NCCL connects only at its first use.
    except dist.DistBackendError as error:
        raise Outage(
            f"the GPUs cannot reach each other ({first_line(error)}); on several machines, set "
            "NCCL_SOCKET_IFNAME to the interface of the network that they share. NCCL_DEBUG=INFO shows more"
        ) from error
