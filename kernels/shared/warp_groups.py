"""The parts of Hopper's kernels in Gluon, in which one group of warps loads tiles and the others multiply them.

A *ring* is a buffer of several stages, with two barriers for each: one says that it is full, and one that it is free.
Both sides count the tiles that have passed through it, and a count gives a stage and its barriers' phase.
"""

import torch
import triton.language as tl

from tiletune.compat import gluon
from tiletune.compat.gluon import gl, hopper
from tiletune.kernels.shared.descriptors import outer_strides

STRIP = tl.constexpr(64)
"""The rows of Hopper's matrix instruction, and so of a group's tile."""


@gluon.constexpr_function
def sums_layout(columns: int) -> gl.NVMMADistributedLayout:
    """How a group of four warps holds the result of a product."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def tile_layout(columns: int) -> gl.NVMMASharedLayout:
    """How shared memory holds a tile of 16-bit values."""
    return gl.NVMMASharedLayout(min(2 * columns, 128), 16)


_BOX_LAYOUT = gl.NVMMASharedLayout(128, 16, 4)


def is_flipped(tensor: torch.Tensor) -> bool:
    """Whether TMA has to address its transpose, as its rows are not contiguous."""
    return tensor.stride(3) != 1


def boxes_of(tensor: torch.Tensor, height: int, width: int) -> gluon.TensorDescriptor | None:
    """None if TMA cannot address it. Both sides of a box are at least 64."""
    sizes, strides = list(tensor.shape), list(tensor.stride())
    if is_flipped(tensor):
        sizes[2:], strides[2:], height, width = sizes[:1:-1], strides[:1:-1], width, height
    if outer := outer_strides(tensor, sizes, strides):
        return gluon.TensorDescriptor(tensor, sizes, [*outer, 1], [1, 1, height, width], _BOX_LAYOUT)
    return None


@gluon.jit
def _make_barriers(COUNT: tl.constexpr, ARRIVALS: tl.constexpr) -> tl.tensor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], hopper.mbarrier.MBarrierLayout())
    for number in gl.static_range(COUNT):
        hopper.mbarrier.init(barriers.index(number), count=ARRIVALS)
    return barriers


@gluon.jit
def ring_around(tiles: tl.tensor, STAGES: tl.constexpr, WRITERS: tl.constexpr, READERS: tl.constexpr) -> tl.tuple:
    """A stage is full after WRITERS arrivals, and free after READERS groups release it."""
    full, free = _make_barriers(STAGES, WRITERS), _make_barriers(STAGES, READERS)
    hopper.fence_async_shared()
    return tiles, full, free


@gluon.jit
def make_ring(source: tl.tensor, STAGES: tl.constexpr, WRITERS: tl.constexpr, READERS: tl.constexpr) -> tl.tuple:
    """Each stage holds one box of `source`."""
    HEIGHT: tl.constexpr = source.block_shape[2]
    WIDTH: tl.constexpr = source.block_shape[3]
    tiles = gl.allocate_shared_memory(source.dtype, [STAGES, HEIGHT, WIDTH], tile_layout(WIDTH))
    return ring_around(tiles, STAGES, WRITERS, READERS)


@gluon.jit
def await_free(ring: tl.tuple, count: tl.tensor) -> tl.tensor:
    """Gives the stage."""
    STAGES: tl.constexpr = ring[1].shape[0]
    stage = count % STAGES
    # A new barrier counts as having ended the phase before its first, so all stages start out free.
    hopper.mbarrier.wait(ring[2].index(stage), count // STAGES & 1 ^ 1)
    return stage


@gluon.jit
def load_into(ring: tl.tuple, stage: tl.tensor, tile: tl.tensor, source: tl.tensor, corner: tl.tuple) -> None:
    """Starts to load a box into a tile of a free stage. That is one writer's arrival."""
    hopper.mbarrier.expect(ring[1].index(stage), source.block_type.nbytes)
    gluon.tma_load(source, corner, ring[1].index(stage), tile.reshape(source.block_shape))


@gluon.jit
def fill(ring: tl.tuple, count: tl.tensor, source: tl.tensor, corner: tl.tuple) -> tl.tensor:
    """Starts to load a box once its stage is free, and gives the stage."""
    stage = await_free(ring, count)
    load_into(ring, stage, ring[0].index(stage), source, corner)
    return stage


@gluon.jit
def await_full(ring: tl.tuple, count: tl.tensor) -> tl.tensor:
    """Gives the stage."""
    STAGES: tl.constexpr = ring[1].shape[0]
    stage = count % STAGES
    hopper.mbarrier.wait(ring[1].index(stage), count // STAGES & 1)
    return stage


@gluon.jit
def release(ring: tl.tuple, stage: tl.tensor) -> None:
    """The products that read the stage have been awaited."""
    tl.debug_barrier()  # One thread arrives for all four warps.
    hopper.mbarrier.arrive(ring[2].index(stage))


@gluon.jit
def corner_of(batch: tl.tensor, head: tl.tensor, row: tl.tensor, column: tl.tensor, FLIPPED: tl.constexpr) -> tl.tuple:
    if FLIPPED:
        row, column = column, row
    return batch, head, row, column


@gluon.jit
def round_pairs(tile: tl.tensor, like: tl.tensor) -> tl.tensor:
    """To the dtype of `like`. With `to`, the compiler packs pairs the wrong way round, or moves them into branches."""
    CODE: tl.constexpr = "cvt.rn.f16x2.f32 $0, $2, $1;" if like.dtype == gl.float16 else "cvt.rn.bf16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(CODE, "=r,r,r", [tile], like.dtype, is_pure=False, pack=2)


@gluon.jit
def split_columns(tile: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    if tile.shape[1] == WIDTH:
        parts = (tile,)
    else:
        left, right = gl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))
        parts = split_columns(left, WIDTH) + split_columns(right, WIDTH)
    return parts


@gluon.jit
def store_tile(target: tl.tensor, corner: tl.tuple, tile: tl.tensor, buffer: tl.tensor, PENDING: tl.constexpr) -> None:
    """Through `buffer`, which none of the group's last PENDING stores used."""
    hopper.tma.store_wait(PENDING)
    tl.debug_barrier()
    buffer.store(tile)
    hopper.fence_async_shared()
    tl.debug_barrier()
    gluon.tma_store(target, corner, buffer.reshape(target.block_shape))
