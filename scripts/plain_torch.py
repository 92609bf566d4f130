"""What one would write first: tiled top-k and a scattered mean in plain torch, for sides that divide by 64.

It does less than the product, which also quantizes, codes and checks.
"""

import torch
from torch import Tensor

K = 64
Picked = dict[str, tuple[Tensor, Tensor]]


def compress(errors: dict[str, Tensor], deltas: dict[str, Tensor]) -> Picked:
    picked = {}
    for name, delta in deltas.items():
        rows, cols = delta.shape
        grid = errors[name].mul_(0.95).add_(delta).view(rows // 64, 64, cols // 64, 64)
        by_tile = grid.permute(0, 2, 1, 3).reshape(-1, 4096)
        places = torch.topk(by_tile.abs(), K, sorted=False).indices
        picked[name] = places, torch.gather(by_tile, 1, places)
        errors[name].copy_(_as_matrix(by_tile.scatter_(1, places, 0.0), rows, cols))
    return picked


def apply(params: dict[str, Tensor], updates: list[Picked]) -> None:
    for name, param in params.items():
        places = torch.cat([update[name][0] for update in updates], dim=1)
        values = torch.cat([update[name][1] for update in updates], dim=1)
        sums = torch.zeros(len(places), 4096).scatter_add_(1, places, values)
        param.sub_(_as_matrix(sums, *param.shape), alpha=1 / len(updates))


def _as_matrix(by_tile: Tensor, rows: int, cols: int) -> Tensor:
    return by_tile.view(rows // 64, cols // 64, 64, 64).permute(0, 2, 1, 3).reshape(rows, cols)
