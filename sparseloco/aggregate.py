"""Everyone's side of SparseLoCo: the outer step, with the same bits on any thread count and backend."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from statistics import median_low
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

from sparseloco import backends, threads, wire
from sparseloco.errors import PayloadError
from sparseloco.layout import Layout
from sparseloco.payload import Bytes, Payload, frozen
from sparseloco.wire import MAX_LEVEL, MIN_LEVEL, Floats

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
Mean = Literal["all", "senders", "between"]


def apply(
    params: Mapping[str, Tensor],
    payloads: Iterable[Bytes | Payload],
    lr: float = 1.0,
    *,
    clip: bool = False,
    mean: Mean = "all",
    backend: backends.BackendName = "auto",
) -> None:
    """In place, params −= lr × the mean of the payloads, which are summed in the order given.

    `clip` first shrinks each update, tensor by tensor, to the median norm. `mean="senders"` divides a
    coordinate by the number of payloads that hold it, and `"between"` by √(senders × all). If any payload
    is bad, nothing is changed.
    """
    if isinstance(payloads, Bytes):
        raise TypeError("payloads is a list of payloads; for one, pass [payload]")
    if not abs(lr) <= MAX_LEVEL:
        raise ValueError(f"lr is {lr}; choose a finite number, no larger than 2^40")
    require_mean(mean)
    layout = Layout.of(params)
    layout.require(params)
    _require_steppable(params)
    chosen = {name: backends.choose(backend, param.device) for name, param in params.items()}
    updates = checked(list(payloads), layout, backend)
    if not updates:
        return

    frames = [update.frame for update in updates]
    values = tables(updates, layout, clip)
    scales = scales_by_senders(len(updates), lr, mean)

    def step(flat: dict[str, Tensor], numbers: Sequence[int], threaded: bool) -> None:
        def step_segment(number: int) -> None:
            segment = layout.segments[number]
            chosen[segment.name].aggregate(segment.of(flat), segment, number, frames, values[number], scales)

        threads.spread(step_segment, numbers, int(layout.sizes[numbers].sum()) if threaded else 0)

    # The test takes microseconds, so it is made once for a backend and not for every tensor.
    batched = {each for each in set(chosen.values()) if isinstance(each, backends.Batched)}
    direct = {
        name: param.detach().view(-1)
        for name, param in params.items()
        if param.is_cpu
        and param.dtype == torch.float32
        and param.is_contiguous()
        and chosen[name] not in batched
    }
    step(direct, [number for name in direct for number in layout.spans[name]], threaded=True)
    for name, param in params.items():
        if name in direct:
            torch.autograd.graph.increment_version(param)  # autograd cannot see a kernel's writes
        else:  # one tensor at a time, through an fp32 copy if need be
            master = param.detach().float().contiguous()
            if isinstance(whole := chosen[name], backends.Batched):
                whole.aggregate_all(master.view(-1), layout, name, frames, values, scales)
            else:
                step({name: master.view(-1)}, layout.spans[name], threaded=param.is_cpu)
            param.detach().copy_(master)


def require_mean(mean: Mean) -> None:
    if mean not in get_args(Mean):
        raise ValueError(f"mean is {mean!r}; choose 'all', 'senders' or 'between'")


def _require_steppable(params: Mapping[str, Tensor]) -> None:
    for name, param in params.items():
        if param.dtype not in DTYPES:
            raise ValueError(f"tensor {name!r} is {param.dtype}; use float32, bfloat16 or float16")
        if (
            any(stride == 0 and side > 1 for stride, side in zip(param.stride(), param.shape, strict=True))
            and param.numel()
        ):
            raise ValueError(f"tensor {name!r} is expanded, so its values share memory; pass a clone")
    places = sorted((str(p.device), p.data_ptr(), name) for name, p in params.items() if p.numel())
    for (*here, name), (*there, twin) in pairwise(places):
        if here == there:
            raise ValueError(f"{name!r} and {twin!r} are one tensor; pass dict(model.named_parameters())")


def checked(payloads: list[Bytes | Payload], layout: Layout, backend: backends.BackendName) -> list[Payload]:
    if any(isinstance(each, Payload) and each.layout.digest != layout.digest for each in payloads):
        raise PayloadError("made for other tensor names or shapes")
    frames = wire.unpack_all([frozen(each) for each in payloads if not isinstance(each, Payload)], layout)
    check = partial(Payload, layout=layout, backend=backend)
    others = iter(threads.spread(check, frames, int(layout.sizes.sum())))
    return [each if isinstance(each, Payload) else next(others) for each in payloads]


def scales_by_senders(count: int, lr: float, mean: Mean) -> Floats:
    """What a coordinate's sum is multiplied by, for each number of the `count` payloads that may hold it."""
    senders = np.arange(count + 1).clip(1)
    # IEEE 754 fixes the rounding of a square root, so every machine gets the same bits.
    divisors = {"all": np.full(count + 1, count), "senders": senders, "between": np.sqrt(senders * count)}
    return np.asarray(lr / divisors[mean], np.float32)


def tables(updates: Sequence[Payload], layout: Layout, clip: bool) -> Floats:
    """Segments × payloads × 4: the value of each code, with the clip folded in."""
    levels = np.stack([update.frame.levels for update in updates], axis=1)
    if clip:
        for name, span in layout.spans.items():
            norms = [update.norms[name] for update in updates]
            # The lower median is some update's own norm: of two, the larger cannot drag it up.
            limit = median_low(norms)
            levels[span] = levels[span] * np.array([[limit / n if n > limit else 1.0] for n in norms])
        levels[levels < MIN_LEVEL] = 0
    return np.concatenate([levels, -levels], axis=2)
