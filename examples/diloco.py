"""DiLoCo's loop with SparseLoCo in place of its all-reduce.

    torchrun --nproc-per-node 2 examples/diloco.py

In DiLoCo, every 15th step would go on like this, sending four bytes for each parameter:

    for param, synced in zip(model.parameters(), synced_params):
        synced.grad = synced.data - param.data
        dist.all_reduce(synced.grad, op=dist.ReduceOp.AVG)
    outer_optimizer.step()
    for param, synced in zip(model.parameters(), synced_params):
        param.data.copy_(synced.data)
"""

import torch
import torch.distributed as dist
from torch import nn

import sparseloco

STEPS = 200


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    teacher = nn.Linear(64, 8).requires_grad_(False)
    held_out = torch.randn(512, 64)

    torch.manual_seed(1 + dist.get_rank())  # each replica draws its own data
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 8))  # with no DistributedDataParallel
    optimizer = sparseloco.SparseLoCo(torch.optim.AdamW(model.parameters(), lr=3e-3), sync_every=15, k=128)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    def loss_on(inputs: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(model(inputs), teacher(inputs))

    first_loss = loss_on(held_out).item()
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss_on(torch.randn(32, 64)).backward()
        optimizer.step()  # every 15th also compresses, gathers and takes the outer step
        scheduler.step()
    optimizer.sync()  # the last five steps

    dense_bytes = optimizer.syncs * sum(param.nbytes for param in model.parameters())
    print(
        f"replica {optimizer.replica}: loss {first_loss:.3f} -> {loss_on(held_out).item():.3f}, "
        f"sent {optimizer.bytes_sent} bytes in place of {dense_bytes}, "
        f"model {sparseloco.model_hash(dict(model.named_parameters()))[:12]}\n",
        end="",  # in one write, so that the ranks' lines do not mix
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
