"""Launches the warp-specialised kernels. Import it only where `has_warp_groups` holds."""

from typing import NamedTuple

import torch

from tiletune.compat.gluon import overlaps_products_from_registers
from tiletune.compat.sole_launch import sole_launcher_for
from tiletune.core.sizes import ceil_div
from tiletune.core.values import Config
from tiletune.kernels.blocksparse.plan import Plan
from tiletune.kernels.blocksparse.scheduling import tile_order, walks_columns
from tiletune.kernels.blocksparse.specialised_dense import strip_product
from tiletune.kernels.blocksparse.specialised_sparse import square_product
from tiletune.kernels.blocksparse.strips import STRIP_ROWS, strips_per_task
from tiletune.kernels.blocksparse.tables import Walk
from tiletune.kernels.shared.warp_groups import boxes_of, is_flipped

# Of 8 KiB each, in Hopper's shared memory.
_SQUARES_THAT_FIT = 28
_MOST_BUFFERS = 4
# A sampled product's result passes through L2 too, and leaves little of it to the operands.
_L2_PARTS = 64


class StripForm(NamedTuple):
    """A flipped operand has contiguous columns."""

    block: int
    strips: int
    width: int
    sparse_flipped: bool
    dense_flipped: bool
    out_flipped: bool
    held: bool
    """Whether the groups hold the dense tile in registers, from which several small blocks read it faster."""


class SquareForm(NamedTuple):
    block: int
    width: int
    buffers: int
    """For each group's stores."""
    left_flipped: bool
    right_flipped: bool


def launch_specialised(config: Config, plan: Plan, *views: torch.Tensor) -> bool:
    """False if it cannot address the operands or the result. The config's other keys then serve a plain kernel."""
    launch = _launch_squares if plan.mode == "sdd" else _launch_strips
    return launch(config | {"schedule": "persistent_lpt"}, plan, *views)


def _launch_squares(config: Config, plan: Plan, left: torch.Tensor, right: torch.Tensor, result: torch.Tensor) -> bool:
    sources = [boxes_of(view, STRIP_ROWS, STRIP_ROWS) for view in (left, right, result)]
    if not all(sources) or is_flipped(result):
        return False
    (m, k), width = left.shape[2:], config["TILE_N"]
    walk, reads = Walk(False, plan.block, width), (k, m + right.shape[3])
    programs, order = tile_order(config | {"L2_PARTS": _L2_PARTS}, plan, walk, result, 1, reads)
    spare = _SQUARES_THAT_FIT - config["num_stages"] * (plan.block + width) // STRIP_ROWS
    form = SquareForm(plan.block, width, min(spare // 2, _MOST_BUFFERS), is_flipped(left), is_flipped(right))
    sole_launcher_for(left.device)(
        square_product, programs, (*sources, plan.tables, *order, k), (form, config["num_stages"]), 4
    )
    return True


def _launch_strips(config: Config, plan: Plan, left: torch.Tensor, right: torch.Tensor, result: torch.Tensor) -> bool:
    batch_step, width = left.stride(0) if len(left) > 1 else 0, config["TILE_N"]
    flips = is_flipped(left), is_flipped(right), is_flipped(result)
    sources = boxes_of(right, STRIP_ROWS, width), boxes_of(result, STRIP_ROWS, STRIP_ROWS)
    has_whole_blocks = (left.mT if flips[0] else left)[0].is_contiguous()
    if not all(sources) or not has_whole_blocks or batch_step % 8 or left.data_ptr() % 16:
        return False
    walk, reads = Walk(walks_columns(plan), 0), (right.shape[2], width)
    programs, order = tile_order(config, plan, walk, result, ceil_div(result.shape[3], width), reads)
    strips, held = strips_per_task(plan.block), config["HOLD"] and overlaps_products_from_registers()
    sole_launcher_for(left.device)(
        strip_product,
        programs,
        (left, *sources, batch_step // 8, plan.tables, *order),
        (StripForm(plan.block, strips, width, *flips, held), config["num_stages"]),
        4,
    )
    return True
