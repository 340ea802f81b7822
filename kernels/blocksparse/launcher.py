"""Maps every mode and transpose onto the kernels, by views alone."""

import functools

import torch

from tiletune.client.probe import interpreting
from tiletune.core.values import Config
from tiletune.kernels.blocksparse.dense_result import band_product, row_product
from tiletune.kernels.blocksparse.descriptors import source_of
from tiletune.kernels.blocksparse.plan import Plan, output_shape
from tiletune.kernels.blocksparse.sparse_result import sampled_product
from tiletune.kernels.blocksparse.tables import Walk
from tiletune.kernels.common import ceil_div
from tiletune.kernels.hardware import HOPPER
from tiletune.kernels.launching import launcher_for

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
    precision = "upcast" if a.dtype == torch.bfloat16 and interpreting() else "tf32" if tf32 else "ieee"
    launch = _launch_sampled if plan.mode == "sdd" else _launch_rows if "PERSISTENT" in config else _launch_bands
    launch(config, plan, (left, right, result), precision)
    return out


def _launch_sampled(config: Config, plan: Plan, views: Views, precision: str) -> None:
    left, right, result = views
    tile_m, tile_n, tile_k = config["TILE_M"], config["TILE_N"], config["TILE_K"]
    tasks_at, n_tasks = plan.tasks(Walk(False, tile_m, tile_n))
    tma = _uses_tma(config, left.device)
    a, a_form = source_of(left, tile_m, tile_k, tma)
    b, b_form = source_of(right, tile_k, tile_n, tma and tile_n == plan.block)
    choices = tile_m < _MATRIX_ROWS, precision, a_form, b_form, config["HALVE"], config["num_stages"]
    launcher_for(left.device)(
        sampled_product,
        result.shape[0] * n_tasks,
        (a, b, result, plan.tables, tasks_at, n_tasks, *left.shape[2:], _strides(views)),
        (plan.block, tile_m, tile_n, tile_k, *choices),
        config["num_warps"],
    )


def _launch_rows(config: Config, plan: Plan, views: Views, precision: str) -> None:
    left, right, result = views
    block, tile_n, tile_k, persistent = plan.block, config["TILE_N"], config["TILE_K"], config["PERSISTENT"]
    tasks_at, n_tasks = plan.tasks(Walk(_by_columns(plan), block))
    batch, _, _, n = result.shape
    tiles, tma = batch * n_tasks * ceil_div(n, tile_n), _uses_tma(config, left.device)
    split = persistent and block * tile_n > _LARGEST_WHOLE_STORE
    sources, forms = zip(
        source_of(left, block, tile_k, tma),
        source_of(right, tile_k, tile_n, tma),
        source_of(result, block, tile_n // 2 if split else tile_n, tma),
        strict=True,
    )
    launcher_for(left.device)(
        row_product,
        min(tiles, _multiprocessors(left.device)) if persistent else tiles,
        (*sources, plan.tables, tasks_at, n_tasks, tiles, config["GROUP"], n, _strides(views)),
        (block, tile_n, tile_k, config["SWAP"], precision, *forms, persistent, split, config["num_stages"]),
        config["num_warps"],
    )


def _launch_bands(config: Config, plan: Plan, views: Views, precision: str) -> None:
    tile_m, tile_n = config["TILE_M"], config["TILE_N"]
    tasks_at, n_tasks = plan.tasks(Walk(_by_columns(plan), tile_m))
    batch, _, m, n = views[2].shape
    launcher_for(views[2].device)(
        band_product,
        batch * n_tasks * ceil_div(n, tile_n),
        (*views, plan.tables, tasks_at, n_tasks, config["GROUP"], m, n, _strides(views)),
        (plan.block, tile_m, tile_n, config["TILE_K"], precision, config["num_stages"]),
        config["num_warps"],
    )


def _by_columns(plan: Plan) -> bool:
    return plan.trans_a if plan.mode == "dsd" else not plan.trans_b


def _strides(views: Views) -> tuple[tuple[int, ...], ...]:
    return views[0].stride(), views[1].stride(), views[2].stride()


def _uses_tma(config: Config, device: torch.device) -> bool:
    return bool(config["TMA"] and (launcher_for(device).arch >= HOPPER.value or interpreting()))


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2
