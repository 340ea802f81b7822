"""The configs of block-sparse matmul: grids for each of its five kernels."""

from tiletune.core.grids import Grid
from tiletune.core.spaces.space import Space
from tiletune.core.values import Config, Shape

_BOTH = [False, True]
_COMMON: Grid = {"TILE_N": [64, 128, 256], "num_warps": [4, 8], "num_stages": [3, 4]}
_BY_ROWS: Grid = {"TILE_K": [16, 32, 64], "SWAP": _BOTH, "TMA": _BOTH, **_COMMON}
_BY_BANDS: Grid = {"TILE_M": [64, 128], "TILE_K": [32, 64], **_COMMON}
# The sparse operand and the result pass through L2 too, so the dense operand often does better with a part of it.
_LPT: Grid = {"schedule": ["lpt"], "L2_PARTS": [1, 2, 4]}
# A few narrow tiles leave the GPU waiting for each load, unless they ask far ahead.
_DEEP: Grid = {"TMA": _BOTH, "schedule": ["single"], "TILE_N": [64], "num_warps": [4], "num_stages": [7]}
# Such tiles also gain from long steps, as each step has a fixed cost.
_LONG: Grid = {"TILE_K": [128, 256], "schedule": ["single"], "num_warps": [4]}
_PLAINLY_SAMPLED: Grid = {"TILE_K": [64], "TMA": [True], "HALVE": [False], "schedule": ["single"], **_COMMON}
_GRIDS: list[Grid] = [
    {
        "TILE_M": [16, 32, 64, 128],
        "TILE_K": [16, 32, 64],
        "TMA": _BOTH,
        "HALVE": _BOTH,
        "schedule": ["single", "lpt", "persistent"],
        **_COMMON,
        "num_stages": [2, 3, 4],
    },
    {"TILE_M": [64], **_PLAINLY_SAMPLED, "num_warps": [4], "BY_COLUMNS": [True]},
    {"TILE_M": [64, 128], **_PLAINLY_SAMPLED, "TILE_N": [128, 256], "SPECIALISE": [True]},
    {"TILE_M": [16, 32, 64], "TILE_N": [16, 32, 64], "TMA": _BOTH, "HALVE": [False], **_LONG, "num_stages": [4, 7]},
    {"TILE_M": [16, 32], "TILE_N": [64], **_LONG, "num_stages": [3, 4]},
    {**_BY_ROWS, "schedule": ["single", "persistent"]},
    {**_BY_ROWS, **_LPT},
    {"TILE_M": [16, 32, 64, 128], "TILE_K": [64], "HALVE": [False], **_DEEP, "TILE_N": [64, 128]},
    {**_BY_ROWS, **_DEEP},
    {**_BY_ROWS, "schedule": ["persistent_lpt"], "L2_PARTS": [1, 2, 4, 64]},
    {**_BY_ROWS, **_LPT, "num_stages": [4], "SPECIALISE": [True], "HOLD": _BOTH},
    {**_BY_BANDS, "schedule": ["single"]},
    {**_BY_BANDS, **_LPT},
]
# Up to these densities, a random layout's rows share too few columns to gain from one tile.
_TOO_SPARSE_FOR_BANDS = {16: 0.07, 32: 0.15}


def _constraint(config: Config, shape: Shape) -> bool:
    """Leaves out what cannot run, and what came near no winner in a sweep of a wider space on Hopper."""
    if ("HALVE" in config) != (shape["mode"] == "sdd"):
        return False
    if "HOLD" in config or config["TILE_K"] > 64:
        suits = _suits_strips if "HOLD" in config else _suits_long_steps
        return shape["dtype"] != "float32" and suits(config, shape["block"])
    suits_kernel = _suits_sampled if "HALVE" in config else _suits_rows if "SWAP" in config else _suits_bands
    area, warps = config.get("TILE_M", shape["block"]) * config["TILE_N"], config["num_warps"]
    suits_warps = area <= 128 * 128 if warps == 4 else area >= 128 * 128
    if shape["dtype"] == "float32":
        # Exact fp32 has no matrix instruction: its product is unrolled into one multiply-add per term.
        unrolled = 0 if shape["tf32"] else area // (32 * warps) * config["TILE_K"]
        is_plain = config.get("TILE_M", shape["block"]) == shape["block"] and not config.get("TMA")
        suits_dtype = is_plain and config["TILE_K"] <= 32 and config["num_stages"] == 3 and unrolled <= 2048
    else:
        # Short steps are for GPUs with little shared memory, which have no TMA.
        longest = min(shape["block"], 64) if "SWAP" in config else 64
        is_short = config["TILE_K"] == 32 < longest and not config.get("TMA") and config["num_stages"] == 4
        # Such a tile of a product with few terms is mostly a store, and gains from room for more programs.
        is_one_large_block = config.get("TILE_M") == config["TILE_N"] == shape["block"] == 128
        is_usual = config["num_stages"] > 2 and (config["TILE_K"] == longest or is_short)
        suits_dtype = is_usual or (is_one_large_block and config["TILE_K"] >= 32)
    # The tables order one batch of a sampled product, so `lpt` can only interleave batches.
    suits_batch = shape["mode"] != "sdd" or config["schedule"] != "lpt" or shape["batch"] > 1
    return bool(suits_warps and suits_dtype and suits_batch and suits_kernel(config, shape["block"]))


def _suits_sampled(config: Config, block: int) -> bool:
    tile_m, tile_n = config["TILE_M"], config["TILE_N"]
    fits = tile_n >= block if tile_m == block else tile_m > max(block, 32) and tile_n >= 128
    suits_grid = config["schedule"] != "persistent" or (tile_n == 256 and config["num_warps"] == 8)
    suits_halving = not config["HALVE"] or tile_n == 256 <= 4 * block
    fits = fits and ("BY_COLUMNS" if tile_m == block else "SPECIALISE") not in config
    # The warp-specialised kernel chooses its own warps, so one number of them is enough.
    fits = fits and ("SPECIALISE" not in config or config["num_warps"] == 4 or tile_m * tile_n > 128 * 128)
    return bool(fits and suits_grid and suits_halving and (tile_m >= 64 or not config["TMA"]))


def _suits_long_steps(config: Config, block: int) -> bool:
    """TMA cannot gather, so it loads only tiles of one block."""
    steps, width = (config["TILE_K"], config["num_stages"]), config["TILE_N"]
    if "HALVE" not in config:
        return config["TILE_M"] == block and steps in ((128, 4), (256, 3))
    suits_width = width == (block if config["TMA"] else 64 if block < 64 else None)
    return config["TILE_M"] == block and suits_width and (steps == (128, 7) or (steps == (256, 4) and width < 64))


def _suits_rows(config: Config, block: int) -> bool:
    suits_swap = (config["SWAP"] or not config["TMA"]) if block < 64 else (not config["SWAP"] or config["TILE_N"] > 64)
    suits_grid = "persistent" not in config["schedule"] or (config["TMA"] and block >= 64)
    return bool(config["TILE_K"] <= block and suits_swap and suits_grid)


def _suits_strips(config: Config, block: int) -> bool:
    """Only TILE_N, L2_PARTS and HOLD are its own. The others are for the kernel by rows, which runs where it cannot."""
    width, holds = config["TILE_N"], config["HOLD"] and block < 64
    return config == in_strips(block, width, config["L2_PARTS"], holds) and (block != 32 or width < 256)


def in_strips(block: int, width: int, l2_parts: int, holds: bool) -> Config:
    """A config of the warp-specialised kernel."""
    tile = {"TILE_K": min(block, 64), "SWAP": block < 64, "TMA": block >= 64, "TILE_N": width, "HOLD": holds}
    order = {"schedule": "lpt", "L2_PARTS": l2_parts}
    return tile | order | {"num_warps": 8 if block * width > 128 * 128 else 4, "num_stages": 4, "SPECIALISE": True}


def _suits_bands(config: Config, block: int) -> bool:
    return bool(config["TILE_M"] > block and config["TILE_K"] >= block)


def _default(shape: Shape) -> Config:
    """Modest tiles, which fit in 64 KiB of shared memory."""
    block, wide = shape["block"], shape["dtype"] == "float32"
    rows_are_alike = shape["pattern"] == "banded" or shape["density"] > _TOO_SPARSE_FOR_BANDS.get(block, 1)
    in_bands = block < 64 and rows_are_alike and not wide
    if shape["mode"] == "sdd":
        return {
            "TILE_M": 128 if in_bands else block,
            "TILE_K": 16 if wide else 32,
            "TMA": False,
            "HALVE": False,
            "schedule": "single",
        } | _modest(shape)
    if in_bands:
        return {"TILE_M": 64, "TILE_K": 32, "schedule": "lpt", "L2_PARTS": 4} | _modest(shape)
    return by_rows(shape)


def by_rows(shape: Shape) -> Config:
    """A config for dsd and dds whose tiles are one block high."""
    choices = {"SWAP": shape["block"] < 64, "TMA": False, "schedule": "lpt", "L2_PARTS": 4}
    return {"TILE_K": 16 if shape["dtype"] == "float32" else min(shape["block"], 32)} | choices | _modest(shape)


def _modest(shape: Shape) -> Config:
    wide = shape["dtype"] == "float32"
    return {"TILE_N": max(64, shape["block"]) if wide else 128, "num_warps": 4, "num_stages": 3 if wide else 4}


SPACE = Space(_GRIDS, _default, _constraint)
