"""The functions of `reference` as Triton kernels, for one segment or for many at once.

Importing this needs triton. `backends.choose` does so on first use, and checks the kernels on the device.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparseloco import threads
from sparseloco.cuda import device, entries, runs, selection, stepping
from sparseloco.kernels import decode as decode
from sparseloco.kernels import survey as survey
from sparseloco.layout import TILE, Ints, Layout, Segment
from sparseloco.wire import EMPTY, Coded, Floats, Frame, rice_bits

ENTRY_BYTES, VALUE_BYTES = 2, 4
# Enough to fill an H100's 132 processors, while their scratch still fits its L2 cache.
MOST_PROGRAMS = 1056


def within(delta: Tensor, limit: float) -> bool:
    return within_all([delta], limit)[0]


def within_all(deltas: Sequence[Tensor], limit: float) -> list[bool]:
    if not deltas:
        return []
    # Unlike `abs`, `aminmax` makes no copy. It passes NaN on.
    ends = torch.stack([end for delta in deltas for end in torch.aminmax(delta)])
    return (ends.float().abs() <= limit).view(-1, 2).all(dim=1).tolist()


def compress(error: Tensor, delta: Tensor, segment: Segment, k: int, beta: float) -> Coded:
    run = runs.Run([segment])
    return _encode([run], [select_run(error, delta, run, k, beta)], error.device)[0]


def compress_all(
    error: Mapping[str, Tensor], delta: Mapping[str, Tensor], layout: Layout, k: int, beta: float
) -> list[Coded]:
    slots = runs.budget(int(layout.sizes.sum())) // (ENTRY_BYTES + VALUE_BYTES)
    plan = list(runs.split(layout.segments, [k], slots))
    selected = [select_run(run.whole.of(error), run.whole.of(delta), run, k, beta) for run in plan]
    return _encode(plan, selected, plan[0].whole.of(error).device) if plan else []


def select_run(error: Tensor, delta: Tensor, run: runs.Run, k: int, beta: float) -> tuple[Tensor, Tensor]:
    """The run's entries and summaries, on their way to the host."""
    tiles, slots = len(run.tile_sizes), run.slots(k)
    values, sent = error.new_zeros(tiles, slots), error.new_empty(tiles, slots, dtype=torch.int16)
    summaries = error.new_empty(len(run.segments), 3, dtype=torch.int32)
    raw = delta.view(torch.int16) if delta.dtype == torch.bfloat16 else delta.float().view(torch.int32)
    beta_bits, aligned = int(np.float32(beta).view(np.int32)), device.aligned(run.cols, error, raw)
    device.launch(
        selection.select, tiles, error, raw, values, sent, len(error), run.cols, slots, k, beta_bits, aligned
    )
    device.launch(
        selection.quantize,
        len(summaries),
        error,
        values,
        sent,
        summaries,
        run.cols,
        slots,
        tiles,
        run.segment_tiles,
    )
    return device.download(sent), device.download(summaries)


def _encode(
    plan: Sequence[runs.Run], selected: Sequence[tuple[Tensor, Tensor]], source: torch.device
) -> list[Coded]:
    device.wait(source)
    jobs: list[tuple[Segment, NDArray[Any], int, int, list[float]]] = []
    for run, (sent, summaries) in zip(plan, selected, strict=True):
        counts, levels = summaries.numpy()[:, 0].astype(np.int64), summaries.numpy().view(np.float32)[:, 1:]
        parts = np.split(sent.numpy(), range(run.segment_tiles, len(sent), run.segment_tiles))
        bits = rice_bits(run.sizes, counts)
        jobs += zip(run.segments, parts, counts.tolist(), bits.tolist(), levels.tolist(), strict=True)

    def encode(number: int) -> Coded:
        segment, part, count, bits, (low, high) = jobs[number]
        if count == 0:
            return EMPTY
        return Coded(count, low, high, entries.encode(part, segment.tiles.first, count, bits).tobytes())

    return threads.spread(encode, range(len(jobs)), sum(int(run.sizes.sum()) for run in plan))


def aggregate(
    param: Tensor, segment: Segment, number: int, frames: Sequence[Frame], tables: Floats, scales: Floats
) -> None:
    _step(param, runs.Run([segment]), slice(number, number + 1), frames, tables, scales, runs.LEAST_BUDGET)


def aggregate_all(
    param: Tensor, layout: Layout, name: str, frames: Sequence[Frame], tables: Floats, scales: Floats
) -> None:
    span, budget = layout.spans[name], runs.budget(int(layout.sizes.sum()))
    number, ks = span.start, [frame.k for frame in frames]
    for run in runs.split(layout.segments[span.start : span.stop], ks, budget // ENTRY_BYTES):
        numbers = slice(number, number + len(run.segments))
        _step(run.whole.of({name: param}), run, numbers, frames, tables[numbers], scales, budget)
        number = numbers.stop


def _step(
    param: Tensor,
    run: runs.Run,
    numbers: slice,
    frames: Sequence[Frame],
    tables: Floats,
    scales: Floats,
    budget: int,
) -> None:
    """Returns before the device is done, so that the next run is decoded meanwhile."""
    tiles, by_senders = len(run.tile_sizes), bool(scales[0] != scales[-1])
    bounds = np.cumsum([0, *(run.slots(frame.k) for frame in frames)], dtype=np.int64)
    sent = _decode(run, numbers, frames, bounds, param.device)
    programs = min(tiles, MOST_PROGRAMS, budget // (TILE * VALUE_BYTES * (1 + by_senders)))
    device.launch(
        stepping.step,
        programs,
        param,
        sent.to(param.device, non_blocking=True),
        *(device.upload(array, param.device) for array in (bounds, tables, scales)),
        param.new_empty(programs * TILE),
        param.new_empty(programs * TILE if by_senders else 1, dtype=torch.int32),
        len(param),
        run.cols,
        tiles,
        run.segment_tiles,
        len(frames),
        int(by_senders),
        device.aligned(run.cols, param),
    )


def _decode(
    run: runs.Run, numbers: slice, frames: Sequence[Frame], bounds: Ints, target: torch.device
) -> Tensor:
    tiles = len(run.tile_sizes)
    sent = device.staging(tiles * int(bounds[-1]), torch.int16, target)
    parts = np.split(sent.numpy(), tiles * bounds[1:-1])

    def decode_payload(r: int) -> None:
        frame = frames[r]
        directory = (column[numbers] for column in (frame.starts, frame.ends, frame.counts, frame.bits))
        data, part = np.frombuffer(frame.data, np.uint8), parts[r].reshape(tiles, -1)
        entries.decode(data, *directory, run.segment_tiles, run.tile_sizes, part)

    threads.spread(decode_payload, range(len(frames)), int(run.sizes.sum()))
    return sent
