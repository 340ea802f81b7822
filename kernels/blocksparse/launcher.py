"""Maps every mode and transpose onto the kernels, by views alone."""

import torch

from tiletune.compat.environment import interpreting
from tiletune.compat.sole_launch import has_warp_groups, sole_launcher_for
from tiletune.core.sizes import ceil_div
from tiletune.core.values import Config
from tiletune.kernels.blocksparse.dense_result import band_product, row_product
from tiletune.kernels.blocksparse.plan import Plan, output_shape
from tiletune.kernels.blocksparse.scheduling import tile_order, walks_columns
from tiletune.kernels.blocksparse.sparse_result import sampled_product
from tiletune.kernels.blocksparse.tables import Walk
from tiletune.kernels.shared.descriptors import has_tma, source_of

# A larger tile leaves in two halves, as its buffer would take the shared memory of a pipeline stage.
_LARGEST_WHOLE_STORE = 128 * 128
# Hopper's matrix instruction needs this many rows, so a lower tile is computed transposed.
_MATRIX_ROWS = 64

Views = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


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
    if config.get("SPECIALISE") and has_warp_groups(a.device):
        from tiletune.kernels.blocksparse.specialised_launcher import launch_specialised

        if launch_specialised(config, plan, left, right, result):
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
    walk, reads = Walk(walks_columns(plan), block), (right.shape[2], tile_n)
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
    walk, reads = Walk(walks_columns(plan), tile_m), (views[1].shape[2], tile_n)
    programs, order = tile_order(config, plan, walk, views[2], ceil_div(n, tile_n), reads)
    sole_launcher_for(views[2].device)(
        band_product,
        programs,
        (*views, plan.tables, *order, m, n, _strides(views)),
        (plan.block, tile_m, tile_n, config["TILE_K"], tile_m < _MATRIX_ROWS, precision, config["num_stages"]),
        config["num_warps"],
    )


def _strides(views: Views) -> tuple[tuple[int, ...], ...]:
    return views[0].stride(), views[1].stride(), views[2].stride()
