"""Block-sparse matmul's tuning declaration."""

import math

import torch

from tiletune.client import Axis, Tolerance, Tunable, register
from tiletune.core.grids import Grid
from tiletune.core.values import Config, Shape
from tiletune.kernels.blocksparse.launcher import launch_product
from tiletune.kernels.blocksparse.plan import BLOCKS, MODES, Plan
from tiletune.kernels.blocksparse.reference import product_fp64
from tiletune.kernels.common import DTYPE_AXIS, DTYPES, ROUNDING

# The axes that each mode's layout covers, and the option that transposes the sparse tensor.
_SPARSE = {"sdd": ("m", "n", "trans_c"), "dsd": ("m", "k", "trans_a"), "dds": ("k", "n", "trans_b")}
# Common densities (5%, 10%, 25%, 50%) lie mid-bucket, so that random layouts around one of them share a winner.
_DENSITY_EDGES = (0.01, 0.03, 0.07, 0.15, 0.35, 0.7, 1.0)
_TILES: Grid = {
    "TILE_N": [16, 32, 64, 128, 256],
    "TILE_K": [16, 32, 64, 128],
    "SWAP": [False, True],
    "num_warps": [2, 4, 8],
}


def _check_shape(shape: Shape) -> None:
    for name in _SPARSE[shape["mode"]][:2]:
        if shape[name] % shape["block"]:
            raise ValueError(f"{name}={shape[name]} must be a multiple of block={shape['block']} in {shape['mode']}")
    if shape["tf32"] and shape["dtype"] != "float32":
        raise ValueError("tf32=true needs dtype=float32")


def _constraint(config: Config, shape: Shape) -> bool:
    block, tile_n, tile_k = shape["block"], config["TILE_N"], config["TILE_K"]
    if shape["mode"] == "sdd":
        suits_mode = "GROUP" not in config and tile_n >= block and tile_k >= 32 - 16 * (shape["dtype"] == "float32")
    else:
        suits_mode = "GROUP" in config and tile_k <= block and tile_n >= 64
    sums_per_thread = block * tile_n // (32 * config["num_warps"])
    # Exact fp32 has no matrix instruction: its product is unrolled into one multiply-add per term.
    unrolled = sums_per_thread * tile_k if shape["dtype"] == "float32" and not shape["tf32"] else 0
    return bool(suits_mode and 2 <= sums_per_thread <= 128 and unrolled <= 2048)


def _default(shape: Shape) -> Config:
    """Modest tiles, which fit in 64 KiB of shared memory."""
    block, wide = shape["block"], shape["dtype"] == "float32"
    config: Config = {
        "TILE_N": max(64, block) if wide else 128,
        "TILE_K": 16 if wide else 32 if shape["mode"] == "sdd" else min(block, 32),
        "SWAP": block < 64,
        "num_warps": 4,
    }
    return {**config, "num_stages": 3} if shape["mode"] == "sdd" else {**config, "GROUP": 4, "num_stages": 4}


def _make_inputs(shape: Shape, device: torch.device) -> tuple[Plan, torch.Tensor, torch.Tensor, bool]:
    mode, block, batch = shape["mode"], shape["block"], shape["batch"]
    rows, columns = (size // block for size in _stored(shape, *_SPARSE[mode]))
    nnz = max(1, round(shape["density"] * rows * columns))
    layout = (torch.randperm(rows * columns) < nnz).view(1, rows, columns)
    plan = Plan.build(layout, block, mode, device, (shape["trans_a"], shape["trans_b"], shape["trans_c"]))

    def operand(own_mode: str) -> torch.Tensor:
        sizes = (nnz, block, block) if mode == own_mode else (1, *_stored(shape, *_SPARSE[own_mode]))
        return torch.randn(batch, *sizes, dtype=DTYPES[shape["dtype"]], device=device)

    # Scaled so that results are near 1, which gives the absolute tolerance its meaning.
    terms = shape["k"] if mode == "sdd" else max(block, shape["k"] * shape["density"])
    return plan, operand("dsd").div_(math.sqrt(terms)), operand("dds"), shape["tf32"]


def _stored(shape: Shape, rows: str, columns: str, transposed: str) -> tuple[int, int]:
    return (shape[columns], shape[rows]) if shape[transposed] else (shape[rows], shape[columns])


def _tolerance(shape: Shape) -> Tolerance:
    # TF32 keeps 10 bits of each input. Otherwise only the fp32 sum errs, and matrix units round it towards zero.
    atol = 1e-2 if shape["tf32"] else 2e-5 * math.sqrt(max(1, shape["k"] / 256))
    return Tolerance(atol, rtol=ROUNDING[shape["dtype"]] + 1e-5)


def _bytes(shape: Shape) -> float:
    elements = sum(
        shape[rows] * shape[columns] * (shape["density"] if mode == shape["mode"] else 1)
        for mode, (rows, columns, _) in _SPARSE.items()
    )
    return float(shape["batch"] * elements * DTYPES[shape["dtype"]].itemsize)


def _suite(size: int, blocks: list[int], densities: list[float], dtype: str) -> list[Grid]:
    sizes = {"m": [size], "n": [size], "k": [size]}
    return [{"mode": MODES, "block": blocks, **sizes, "density": densities, "dtype": [dtype]}]


BLOCKSPARSE = register(
    Tunable(
        name="blocksparse",
        summary="Matrix products with a block-sparse result (sdd), left (dsd) or right (dds) operand",
        axes=[
            Axis("mode", "text", choices=MODES),
            Axis("block", choices=BLOCKS),
            *(Axis(name, ranged=True, bucketed=True) for name in "mnk"),
            Axis("density", "float", ranged=True, bucketed=True, edges=_DENSITY_EDGES, maximum=1),
            DTYPE_AXIS,
            Axis("batch", ranged=True, bucketed=True, default=1),
            *(Axis(name, "bool", default=False) for name in ("trans_a", "trans_b", "trans_c", "tf32")),
        ],
        check_shape=_check_shape,
        space=[
            {**_TILES, "num_stages": [2, 3, 4, 5]},
            # Reading the layout takes pipeline stages of its own, so dsd and dds gain from more of them.
            {**_TILES, "GROUP": [1, 4, 16], "num_stages": [2, 3, 4, 5, 7]},
        ],
        constraint=_constraint,
        default=_default,
        make_inputs=_make_inputs,
        launch=launch_product,
        reference=product_fp64,
        tolerance=_tolerance,
        bytes=_bytes,
        flops=lambda shape: 2 * shape["batch"] * shape["m"] * shape["n"] * shape["k"] * shape["density"],
        suites={
            "tiny": _suite(32, [16], [0.5], "float32"),
            "starter": _suite(4096, [64], [0.25], "bfloat16"),
            "pruned": _suite(4096, [64, 128], [0.1, 0.25, 0.5], "bfloat16"),
        },
    )
)
