"""Launches the two products of quantised experts, and prepares the rows for each."""

from typing import NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from tiletune.compat.direct_launch import HOPPER, launcher_for
from tiletune.compat.environment import interpreting
from tiletune.core.sizes import ceil_div
from tiletune.core.spaces.moe_tilings import MXFP4_BLOCK, Tiling
from tiletune.kernels.moe.grouped import Epilogue, allocate, device_facts, first_operands, with_strides
from tiletune.kernels.moe.quantised.formats import as_read
from tiletune.kernels.moe.quantised.product import quantised_product
from tiletune.kernels.moe.quantised.runs import prepare_rows
from tiletune.kernels.moe.request import Request
from tiletune.kernels.routing.outputs import HEIGHTS, Outputs, most_tiles
from tiletune.kernels.shared.descriptors import has_tma, outer_strides
from tiletune.kernels.shared.tile_io import DESCRIPTOR, POINTER

FIRST_WITH_FP8 = 89
_MXFP4_RUN = 128
_PREPARED_COLUMNS = 256
# From this many values on, a program prepares more rows, so that enough loads are in flight.
_MANY_VALUES = 2**22
_REGISTERS, _REGISTERS_BESIDE_SUMS = 65536, 96


class Prepared(NamedTuple):
    """Rows as `runs.py` describes them."""

    values: torch.Tensor
    length: int
    scales: torch.Tensor | None


def lacking_hardware(weights: str, device: torch.device) -> str | None:
    """Why this format cannot run on the current device, if it cannot."""
    if weights == "fp8_block" and launcher_for(device).arch < FIRST_WITH_FP8 and not interpreting():
        return (
            "fp8_block weights need an NVIDIA GPU that multiplies fp8, of compute capability 8.9 or later; "
            "on this GPU, dequantise them first"
        )
    return None


def launch_first(tiling: Tiling, request: Request, order: Outputs, may_prepare: bool) -> torch.Tensor | Prepared:
    """Gives a row for each position. They are prepared for the second product if a tile is wide enough."""
    assert request.w1_scale is not None
    # Alternating rows stay together, since they share their blocks of fp8 scales.
    (w1, w1_scale), epilogue = first_operands(request, order, request.interleaved, request.w1, request.w1_scale)
    return _launch(tiling, request, prepare(request.x, request), (w1, w1_scale), order, epilogue, may_prepare)


def launch_second(tiling: Tiling, request: Request, values: torch.Tensor | Prepared, order: Outputs) -> torch.Tensor:
    assert request.w2_scale is not None
    left = values if isinstance(values, Prepared) else prepare(values, request, is_between=True)
    rows = _launch(tiling, request, left, (request.w2[:, None], request.w2_scale[:, None]), order, Epilogue(), False)
    assert not isinstance(rows, Prepared)
    return rows


def _run_of(request: Request) -> int:
    return request.block if request.weights == "fp8_block" else _MXFP4_RUN


def _allocate_prepared(rows: int, columns: int, request: Request) -> Prepared:
    x, runs = request.x, ceil_div(columns, _run_of(request))
    length = runs * _run_of(request)
    if request.weights == "mxfp4":
        return Prepared(x.new_empty(rows, length), length, None)
    values = x.new_empty(rows, length, dtype=torch.float8_e4m3fn)
    return Prepared(values, length, x.new_empty(runs, rows, dtype=torch.float32))


def prepare(source: torch.Tensor, request: Request, is_between: bool = False) -> Prepared:
    rows, columns = source.shape
    prepared, height = _allocate_prepared(rows, columns, request), 4 if rows * columns < _MANY_VALUES else 16
    launcher_for(source.device)(
        prepare_rows,
        ceil_div(rows, height) * ceil_div(columns, _PREPARED_COLUMNS),
        (with_strides(source), tuple(prepared), rows, columns),
        (height, _PREPARED_COLUMNS, _run_of(request), request.power_of_two_scales, is_between),
        4,
    )
    return prepared


def _launch(
    tiling: Tiling,
    request: Request,
    left: Prepared,
    stored: tuple[torch.Tensor, torch.Tensor],
    order: Outputs,
    epilogue: Epilogue,
    may_prepare: bool,
) -> torch.Tensor | Prepared:
    """`stored` is weights and scales, as [experts, halves, rows, columns]. A first product has an activation."""
    (weights, scales), x, run = as_read(*stored), request.x, _run_of(request)
    is_first, is_fp8, is_persistent = epilogue.activation != "none", left.scales is not None, tiling.kind != "scaled"
    (experts, halves, rows, _), slots, (_, hidden, width) = weights.shape, len(order.slots), request.sizes()
    m, n, k = tiling.m, tiling.n, run if is_fp8 else tiling.k
    depth, columns, tile_columns = (hidden, width, n // request.halves()) if is_first else (width, hidden, n)
    tma, pieces = has_tma(x.device) and x.itemsize == 2, 2 if is_fp8 and n == 256 else 1

    source, load, prepared = weights, None, None
    if tma and (strides := outer_strides(weights, weights.shape, weights.stride())):
        together = halves if pieces == 1 else 1
        box = [1, together, n // pieces // together, k if is_fp8 else k // 8]
        source = TensorDescriptor(weights, list(weights.shape), [*strides, 1], box)
    if tma and not is_first and m >= 64:
        load = TensorDescriptor(left.values, list(left.values.shape), [left.length, 1], [m, k])
    store_width = tile_columns // 2 if tile_columns > 16 * tiling.warps else tile_columns
    if may_prepare and tile_columns >= (run if is_fp8 else MXFP4_BLOCK):
        result, store, prepared = x, None, _allocate_prepared(slots, columns, request)
    else:
        result, store = allocate(x, slots, columns, m, store_width, tma and is_persistent)

    level, column_tiles = HEIGHTS.index(m), ceil_div(prepared.length if prepared else columns, tile_columns)
    tile_map = order.tile_maps[level * (len(order.tile_maps) // len(HEIGHTS)) :]
    programs, (multiprocessors, shared_memory) = most_tiles(slots, experts, m) * column_tiles, device_facts(x.device)
    stage = m * k * left.values.itemsize + (n * k + 4 * (m + n) if is_fp8 else n * k // 2)
    kept = m * store_width * x.itemsize if is_persistent else 0
    if not is_fp8 and launcher_for(x.device).arch != HOPPER.value:
        kept += n * k * x.itemsize  # Elsewhere the decoded weights may pass through shared memory.
    stages = max(1, min(tiling.stages, (shared_memory - kept) // stage))
    if is_persistent:
        by_registers = _REGISTERS // (2 * m * n // pieces + 32 * tiling.warps * _REGISTERS_BESIDE_SUMS)
        programs = min(programs, multiprocessors * max(1, min(shared_memory // (stages * stage + kept), by_registers)))
    form, powers = POINTER.value if source is weights else DESCRIPTOR.value, request.power_of_two_scales
    launcher_for(x.device)(
        quantised_product,
        programs,
        (
            tuple(left),
            len(left.values),
            order.slots if is_first else None,
            request.topk_ids.shape[1],
            load,
            source,
            with_strides(weights),
            with_strides(scales),
            result,
            store,
            tuple(prepared or (None, None, None)),
            slots,
            (*with_strides(epilogue.bias), epilogue.gates, epilogue.numbers),
            (rows, depth, columns),
            (tile_map, order.offsets, order.tile_offsets),
            level * (experts + 1) + experts,
            column_tiles,
        ),
        (m, n, k, stages, tiling.heights, is_persistent, halves, form, epilogue.activation, powers),
        tiling.warps,
    )
    return result if prepared is None else prepared
