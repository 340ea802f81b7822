"""The per-expert tables that follow from a histogram, which is zero past E. `parts` programs share each table."""

import triton
import triton.language as tl

from tiletune.kernels.shared.hardware import await_earlier_kernels


@triton.jit
def expert_ids(E_PAD: tl.constexpr) -> tl.tensor:
    # A wide load or store would put neighbours in one thread, and every scattered store would have to undo that.
    return tl.max_contiguous(tl.arange(0, E_PAD), 1)


@triton.jit
def write_offsets(hist: tl.tensor, part: tl.tensor, offsets_ptr: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """Stores the E + 1 running totals, and returns those before each expert."""
    experts, ends = tl.arange(0, hist.shape[0]), tl.cumsum(hist, axis=0)
    tl.store(offsets_ptr, 0, mask=part == 0)
    tl.store(offsets_ptr + 1 + experts, ends, mask=experts < tl.where(part == 0, E, 0))
    return ends - hist


@triton.jit
def fill(
    pointer: tl.tensor, value: tl.constexpr, start: tl.tensor, end: tl.tensor, part: tl.tensor, parts: tl.tensor
) -> None:
    for first in tl.range(start + part * 256, end, parts * 256, num_stages=1):
        entries = first + tl.arange(0, 256)
        tl.store(pointer + entries, value, mask=entries < end)


@triton.jit
def write_tiles(
    hist: tl.tensor,
    level: tl.tensor,
    part: tl.tensor,
    parts: tl.tensor,
    tile_offsets_ptr: tl.tensor,
    tile_maps_ptr: tl.tensor,
    map_length: tl.tensor,
    E: tl.constexpr,
) -> None:
    """The running totals and the map for tiles of 16 << level rows."""
    experts = tl.arange(0, hist.shape[0])
    tiles = (hist + ((16 << level) - 1)) >> (4 + level)
    firsts = write_offsets(tiles, part, tile_offsets_ptr + level * (E + 1), E)
    map_ptr = tile_maps_ptr + level * map_length
    # A map whose tile numbers could need more than 15 bits is not handed out.
    for tile in tl.range(part, tl.minimum(tl.max(tiles, axis=0), tl.minimum(map_length, 1 << 15)), parts, num_stages=1):
        # The bounds keep a caller's wrong histogram from writing outside the map.
        entries = firsts + tile
        tl.store(
            map_ptr + entries, (tile << 16) + experts, mask=(tile < tiles) & (entries >= 0) & (entries < map_length)
        )
    fill(map_ptr, -1, tl.minimum(tl.maximum(tl.sum(tiles, axis=0), 0), map_length), map_length, part, parts)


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
    ARCH: tl.constexpr,
) -> None:
    await_earlier_kernels(ARCH)
    experts = expert_ids(E_PAD)
    hist = tl.load(hist_ptr + experts, mask=experts < E, other=0)
    task, parts = tl.program_id(0), tl.num_programs(0) // (HEIGHTS + 1)
    level, part = task % (HEIGHTS + 1), task // (HEIGHTS + 1)
    if level < HEIGHTS:
        write_tiles(hist, level, part, parts, tile_offsets_ptr, tile_maps_ptr, map_length, E)
    else:
        write_offsets(hist, part, offsets_ptr, E)
