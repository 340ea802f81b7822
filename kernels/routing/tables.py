"""The per-expert tables that follow from a histogram."""

import triton
import triton.language as tl


@triton.jit
def write_tables(
    hist: tl.tensor,
    task: tl.tensor,
    offsets_ptr: tl.tensor,
    tile_offsets_ptr: tl.tensor,
    tile_maps_ptr: tl.tensor,
    map_length: tl.tensor,
    E: tl.constexpr,
    HEIGHTS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Does one of HEIGHTS * ceil(map_length / CHUNK) tasks: a chunk of one tile height's map.

    The first chunk of each height also writes its running totals. `hist` is zero past E.
    """
    level, start = task % HEIGHTS, task // HEIGHTS * CHUNK
    experts = tl.arange(0, hist.shape[0])
    tiles = (hist + ((16 << level) - 1)) >> (4 + level)
    ends = tl.cumsum(tiles, axis=0)
    if start == 0:
        totals_ptr = tile_offsets_ptr + level * (E + 1)
        tl.store(totals_ptr, 0)
        tl.store(totals_ptr + 1 + experts, ends, mask=experts < E)
    if task == 0:
        tl.store(offsets_ptr, 0)
        tl.store(offsets_ptr + 1 + experts, tl.cumsum(hist, axis=0), mask=experts < E)

    entries = start + tl.arange(0, CHUNK)
    # An entry belongs to the first expert whose tiles end after it. A binary search finds that one.
    owners = tl.zeros((CHUNK,), tl.int32)
    firsts = tl.zeros((CHUNK,), tl.int32)
    for depth in tl.static_range(1, 16):
        if hist.shape[0] >> depth > 0:
            end = tl.gather(ends, owners + ((hist.shape[0] >> depth) - 1), axis=0)
            firsts = tl.where(end <= entries, end, firsts)
            owners += tl.where(end <= entries, hist.shape[0] >> depth, 0)
    packed = tl.where(entries < tl.sum(tiles, axis=0), ((entries - firsts) << 16) + owners, -1)
    tl.store(tile_maps_ptr + level * map_length + entries, packed, mask=entries < map_length)


@triton.jit(do_not_specialize=["map_length"])
def tables_from_histogram(
    hist_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    tile_offsets_ptr: tl.tensor,
    tile_maps_ptr: tl.tensor,
    map_length: tl.tensor,
    E: tl.constexpr,
    E_PAD: tl.constexpr,
    HEIGHTS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    experts = tl.arange(0, E_PAD)
    hist = tl.load(hist_ptr + experts, mask=experts < E, other=0)
    write_tables(hist, tl.program_id(0), offsets_ptr, tile_offsets_ptr, tile_maps_ptr, map_length, E, HEIGHTS, CHUNK)
