"""The parts of Hopper's kernels in Gluon, in which one group of warps loads tiles and the others multiply them.

A *ring* is a buffer of several stages, with two barriers for each: one says that it is full, and one that it is free.
Both sides count the tiles that have passed through it, and a count gives a stage and its barriers' phase.
"""

import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tiletune.compat import gluon
from tiletune.compat.gluon import gl, hopper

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


def boxes_of(plain: TensorDescriptor) -> gluon.TensorDescriptor:
    """Gluon's form of a descriptor from `source_of`, whose boxes are at least 64 wide."""
    return gluon.TensorDescriptor(plain.base, plain.shape, plain.strides, plain.block_shape, _BOX_LAYOUT)


@gluon.jit
def _make_barriers(COUNT: tl.constexpr, ARRIVALS: tl.constexpr) -> tl.tensor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], hopper.mbarrier.MBarrierLayout())
    for number in gl.static_range(COUNT):
        hopper.mbarrier.init(barriers.index(number), count=ARRIVALS)
    return barriers


@gluon.jit
def make_ring(source: tl.tensor, STAGES: tl.constexpr, WRITERS: tl.constexpr, READERS: tl.constexpr) -> tl.tuple:
    """For the boxes of `source`. A stage is full after WRITERS arrivals, and free after READERS groups release it."""
    HEIGHT: tl.constexpr = source.block_shape[2]
    WIDTH: tl.constexpr = source.block_shape[3]
    tiles = gl.allocate_shared_memory(source.dtype, [STAGES, HEIGHT, WIDTH], tile_layout(WIDTH))
    full, free = _make_barriers(STAGES, WRITERS), _make_barriers(STAGES, READERS)
    hopper.fence_async_shared()
    return tiles, full, free


@gluon.jit
def fill(ring: tl.tuple, count: tl.tensor, source: tl.tensor, corner: tl.tuple) -> tl.tensor:
    """Starts to load a box once its stage is free, and gives the stage. That is one writer's arrival."""
    STAGES: tl.constexpr = ring[0].shape[0]
    stage = count % STAGES
    # A new barrier counts as having ended the phase before its first, so all stages start out free.
    hopper.mbarrier.wait(ring[2].index(stage), count // STAGES & 1 ^ 1)
    hopper.mbarrier.expect(ring[1].index(stage), source.block_type.nbytes)
    gluon.tma_load(source, corner, ring[1].index(stage), ring[0].index(stage).reshape(source.block_shape))
    return stage


@gluon.jit
def await_full(ring: tl.tuple, count: tl.tensor) -> tl.tensor:
    """Gives the stage."""
    STAGES: tl.constexpr = ring[0].shape[0]
    stage = count % STAGES
    hopper.mbarrier.wait(ring[1].index(stage), count // STAGES & 1)
    return stage


@gluon.jit
def release(ring: tl.tuple, stage: tl.tensor) -> None:
    """The products that read the stage have been awaited."""
    tl.debug_barrier()  # One thread arrives for all four warps.
    hopper.mbarrier.arrive(ring[2].index(stage))


@gluon.jit
def store_tile(target: tl.tensor, corner: tl.tuple, tile: tl.tensor, buffer: tl.tensor, PENDING: tl.constexpr) -> None:
    """Through `buffer`, which none of the group's last PENDING stores used."""
    hopper.tma.store_wait(PENDING)
    tl.debug_barrier()
    buffer.store(tile)
    hopper.fence_async_shared()
    tl.debug_barrier()
    gluon.tma_store(target, corner, buffer.reshape(target.block_shape))
