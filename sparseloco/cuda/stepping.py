"""The Triton kernel for `reference.aggregate`, over a run of segments.

Shapes: C = 4096 places in a tile, B slots read at a time.
"""

import triton.language as tl

from sparseloco.cuda.tiles import ALIGNMENT, TILE, kernel, locate

BLOCK = tl.constexpr(128)


@kernel
def step(
    param,
    entries,
    bounds,
    tables,
    scales,
    totals,
    senders,
    size: tl.int64,
    cols: tl.int64,
    tiles: tl.int64,
    segment_tiles: tl.int64,
    payloads: tl.int32,
    by_senders: tl.int32,
    ALIGNED: tl.constexpr,
):
    """θ ← θ − α·mean(q). Programs take tiles in turn, each with its own tile of `totals` and `senders`.

    Payload r has `bounds[r + 1] − bounds[r]` slots a tile, from `entries[tiles × bounds[r]]` on.
    """
    tile, place_C = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    totals = tl.multiple_of(totals + tile * TILE, ALIGNMENT)
    senders = tl.multiple_of(senders + tile * TILE, ALIGNMENT)
    while tile < tiles:
        tl.store(totals + place_C, 0.0)
        if by_senders != 0:
            tl.store(senders + place_C, 0)
        tl.debug_barrier()

        table, r = tables + tile // segment_tiles * payloads * 4, 0
        while r < payloads:
            before = tl.load(bounds + r)
            slots = tl.load(bounds + r + 1) - before
            start = before * tiles + tile * slots
            end = start + slots
            while start < end:
                slot_B = start + tl.arange(0, BLOCK)
                entry_B = tl.load(entries + slot_B, slot_B < end, -1).to(tl.int32)
                sent_B, at_B = entry_B >= 0, entry_B >> 2
                value_B = tl.load(table + r * 4 + (entry_B & 3))
                tl.store(totals + at_B, tl.load(totals + at_B, sent_B, 0.0) + value_B, sent_B)
                if by_senders != 0:
                    tl.store(senders + at_B, tl.load(senders + at_B, sent_B, 0) + 1, sent_B)
                start += BLOCK
            # A payload holds a position once, so this alone puts every sum in the step's order.
            tl.debug_barrier()
            r += 1

        origin, _, offset_C, position_C, real_C = locate(tile, size, cols, ALIGNED)
        change_C = tl.load(totals + position_C)
        if by_senders != 0:
            change_C *= tl.load(scales + tl.load(senders + position_C))
        else:
            change_C *= tl.load(scales)
        target = param + origin
        if ALIGNED:
            target = tl.multiple_of(target, ALIGNMENT)
        tl.store(target + offset_C, tl.load(target + offset_C, real_C, 0.0) - change_C, real_C)
        tl.debug_barrier()  # the scratch is read before it is cleared
        tile += tl.num_programs(0)
