"""Maps every mode and transpose onto the kernels, by views alone."""

from typing import Any, NamedTuple

import torch

from tiletune.compat.environment import interpreting
from tiletune.compat.sole_launch import has_warp_groups, sole_launcher_for
from tiletune.core.sizes import ceil_div
from tiletune.core.values import Config
from tiletune.kernels.blocksparse.dense_result import band_product, row_product
from tiletune.kernels.blocksparse.plan import Plan, output_shape
from tiletune.kernels.blocksparse.sparse_result import sampled_product
from tiletune.kernels.blocksparse.strips import STRIP_ROWS, strips_per_task
from tiletune.kernels.blocksparse.tables import TASK_SIZE, Walk
from tiletune.kernels.schedulers.schedule import remembered_schedule
from tiletune.kernels.shared.descriptors import has_tma, source_of
from tiletune.kernels.shared.tile_io import DESCRIPTOR_OF_TRANSPOSE, POINTER

# A larger tile leaves in two halves, as its buffer would take the shared memory of a pipeline stage.
_LARGEST_WHOLE_STORE = 128 * 128
# Hopper's matrix instruction needs this many rows, so a lower tile is computed transposed.
_MATRIX_ROWS = 64

Views = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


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


def launch_product(
    config: Config, plan: Plan, a: torch.Tensor, b: torch.Tensor, tf32: bool, out: torch.Tensor | None = None
) -> torch.Tensor:
    """No size is zero."""
    if out is None:
        out = a.new_empty(output_shape(plan, a, b))
    left, right, result = a.mT if plan.trans_a else a, b.mT if plan.trans_b else b, out
    # (AB)ᵀ = BᵀAᵀ turns dds into dsd, and computes a transposed sdd in its stored form.
    if plan.mode == "dds" or (plan.mode == "sdd" and plan.trans_c):
        left, right = right.mT, left.mT
    if plan.mode != "sdd" and plan.trans_c != (plan.mode == "dds"):
        result = out.mT
    if config.get("SPECIALISE") and _launch_strips(config, plan, (left, right, result)):
        return out
    precision = "upcast" if a.dtype == torch.bfloat16 and interpreting() else "tf32" if tf32 else "ieee"
    launch = _launch_sampled if plan.mode == "sdd" else _launch_rows if "SWAP" in config else _launch_bands
    launch(config, plan, (left, right, result), precision)
    return out


def _launch_sampled(config: Config, plan: Plan, views: Views, precision: str) -> None:
    if by_columns := config.get("BY_COLUMNS", False):
        views = views[1].mT, views[0].mT, views[2].mT
    left, right, result = views
    tile_m, tile_n, tile_k = config["TILE_M"], config["TILE_N"], config["TILE_K"]
    m, k = left.shape[2:]
    programs, order = tile_order(config, plan, Walk(by_columns, tile_m, tile_n), result, 1, (k, m + right.shape[3]))
    tma = config["TMA"] and has_tma(left.device)
    a, a_form = source_of(left, tile_m, tile_k, tma)
    b, b_form = source_of(right, tile_k, tile_n, tma and tile_n == plan.block)
    choices = tile_m < _MATRIX_ROWS, precision, a_form, b_form, config["HALVE"], config["num_stages"]
    sole_launcher_for(left.device)(
        sampled_product,
        programs,
        (a, b, result, plan.tables, *order, m, k, _strides(views)),
        (plan.block, tile_m, tile_n, tile_k, *choices),
        config["num_warps"],
    )


def _launch_rows(config: Config, plan: Plan, views: Views, precision: str) -> None:
    left, right, result = views
    block, tile_n, tile_k, n = plan.block, config["TILE_N"], config["TILE_K"], result.shape[3]
    walk, reads = Walk(_by_columns(plan), block), (right.shape[2], tile_n)
    programs, order = tile_order(config, plan, walk, result, ceil_div(n, tile_n), reads)
    persistent, tma = config["schedule"].startswith("persistent"), config["TMA"] and has_tma(left.device)
    split = persistent and block * tile_n > _LARGEST_WHOLE_STORE
    sources, forms = zip(
        source_of(left, block, tile_k, tma),
        source_of(right, tile_k, tile_n, tma),
        source_of(result, block, tile_n // 2 if split else tile_n, tma),
        strict=True,
    )
    sole_launcher_for(left.device)(
        row_product,
        programs,
        (*sources, plan.tables, *order, n, _strides(views)),
        (block, tile_n, tile_k, config["SWAP"], precision, *forms, persistent, split, config["num_stages"]),
        config["num_warps"],
    )


def _launch_bands(config: Config, plan: Plan, views: Views, precision: str) -> None:
    tile_m, tile_n = config["TILE_M"], config["TILE_N"]
    m, n = views[2].shape[2:]
    walk, reads = Walk(_by_columns(plan), tile_m), (views[1].shape[2], tile_n)
    programs, order = tile_order(config, plan, walk, views[2], ceil_div(n, tile_n), reads)
    sole_launcher_for(views[2].device)(
        band_product,
        programs,
        (*views, plan.tables, *order, m, n, _strides(views)),
        (plan.block, tile_m, tile_n, config["TILE_K"], precision, config["num_stages"]),
        config["num_warps"],
    )


def _launch_strips(config: Config, plan: Plan, views: Views) -> bool:
    """False if it cannot run here. The config's other keys then serve the kernel by rows."""
    (left, right, result), width = views, config["TILE_N"]
    batch_step, flipped = left.stride(0) if len(left) > 1 else 0, left.stride(3) != 1
    has_whole_blocks = (left.mT if flipped else left)[0].is_contiguous() and not (
        batch_step % 8 or left.data_ptr() % 16
    )
    if not has_whole_blocks or not has_warp_groups(left.device):
        return False
    from tiletune.compat.gluon import overlaps_products_from_registers
    from tiletune.kernels.blocksparse.specialised import strip_product
    from tiletune.kernels.shared.warp_groups import boxes_of

    sources, forms = zip(
        source_of(right, STRIP_ROWS, width, True), source_of(result, STRIP_ROWS, STRIP_ROWS, True), strict=True
    )
    if POINTER.value in forms:
        return False
    walk, reads = Walk(_by_columns(plan), 0), (right.shape[2], width)
    persistent = config | {"schedule": "persistent_lpt"}
    programs, order = tile_order(persistent, plan, walk, result, ceil_div(result.shape[3], width), reads)
    flips = flipped, forms[0] == DESCRIPTOR_OF_TRANSPOSE.value, forms[1] == DESCRIPTOR_OF_TRANSPOSE.value
    strips, held = strips_per_task(plan.block), config["HOLD"] and overlaps_products_from_registers()
    sole_launcher_for(left.device)(
        strip_product,
        programs,
        (left, *map(boxes_of, sources), batch_step // 8, plan.tables, *order),
        (StripForm(plan.block, strips, width, *flips, held), config["num_stages"]),
        4,
    )
    return True


def tile_order(
    config: Config, plan: Plan, walk: Walk, result: torch.Tensor, columns: int, reads: tuple[int, int]
) -> tuple[int, tuple[Any, ...]]:
    """The number of programs, and the arguments that give each its tiles.

    To the scheduler a task is a block, and a column of tiles is a head. Of each head of the dense operands, one such
    column `reads` a matrix of this size. Those that run side by side get one of L2_PARTS parts of the cache.
    """
    tasks_at, n_tasks = plan.tasks(walk)
    schedule = remembered_schedule(
        config["schedule"],
        result.device,
        num_block=n_tasks,
        num_head=columns,
        num_batch=result.shape[0],
        seqlen_k=plan.heads * reads[0] * config.get("L2_PARTS", 1),
        headdim=reads[1],
        headdim_v=0,
        element_size=result.element_size(),
    )
    # The tables hold the longest task first, and a longest-first schedule begins with the last block.
    if config["schedule"].endswith("lpt"):
        return schedule.programs, (tasks_at + TASK_SIZE * (n_tasks - 1), -TASK_SIZE, schedule.state)
    return schedule.programs, (tasks_at, TASK_SIZE, schedule.state)


def _by_columns(plan: Plan) -> bool:
    return plan.trans_a if plan.mode == "dsd" else not plan.trans_b


def _strides(views: Views) -> tuple[tuple[int, ...], ...]:
    return views[0].stride(), views[1].stride(), views[2].stride()
