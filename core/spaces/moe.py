"""The configs of the MoE layer. Those for quantised weights are in `moe_quantised.py`."""

from tiletune.core.sizes import power_of_two_from
from tiletune.core.spaces import moe_quantised
from tiletune.core.spaces.moe_tilings import (
    PRODUCTS,
    SHARED_MEMORY,
    UNQUANTISED,
    VECTOR_KINDS,
    Tiling,
    Tilings,
    config_of,
    grids_of,
    local_slots,
    picks_and_depth,
    tiling_of,
    weights_of,
)
from tiletune.core.spaces.space import Space
from tiletune.core.values import Config, Shape

# What came near no winner in a sweep of a wider space on Hopper is left out.
_TILINGS: Tilings = [
    (["vectors"], [1], [1, 2, 4, 8, 16], [256, 512, 1024, 2048], [2, 4, 8], [1], [1]),
    (["tiles", "persistent"], [16], [64, 128], [128, 256], [4], [3, 5], [1]),
    (["tiles"], [32], [64, 128], [128], [4], [3, 5], [2]),
    (["persistent"], [32], [64, 128], [128], [4], [4], [1]),
    (["tiles"], [64], [64, 128], [64, 128], [4], [3, 4], [3]),
    (["persistent"], [64], [128], [64, 128], [4], [3, 4], [1]),
    (["tiles", "persistent"], [128], [256], [64], [8], [3, 4], [1, 2, 3]),
    (["tiles", "persistent"], [128], [128], [64], [4, 8], [3, 6], [1, 3]),
    (["tiles"], [16, 32], [32, 64], [32], [2, 4], [2], [1]),
]
# At this many bytes, reading some experts twice takes as long as sorting and summing.
_CHEAP_TO_REREAD = 2**24


def _reread_bytes(shape: Shape) -> float:
    """About how many bytes of weights belong to an expert that another token has picked too."""
    tokens, slots = power_of_two_from(shape["tokens"]), local_slots(shape)
    repeats = slots * slots * (1 - 1 / tokens) / (2 * shape["experts"])
    return float(repeats * 6 * shape["hidden"] * shape["width"])


def _constraint(config: Config, shape: Shape) -> bool:
    return all(_suits(tiling_of(config, product), product, shape) for product in PRODUCTS)


def _suits(tiling: Tiling, product: str, shape: Shape) -> bool:
    is_quantised = weights_of(shape) != UNQUANTISED
    if tiling.kind in VECTOR_KINDS and not _has_few_slots(shape):
        return False
    if is_quantised or tiling.kind in moe_quantised.KINDS:
        return is_quantised and moe_quantised.suits(tiling, product, shape)
    if tiling.kind == "vectors":
        return _suits_vectors(tiling, product, shape)
    m, n, k, rows = tiling.m, tiling.n, tiling.k, local_slots(shape) / shape["experts"]
    if shape["dtype"] == "float32" or k == 32:
        return shape["dtype"] == "float32" and k == 32
    # A persistent loop cannot branch on a tile's height, and gains nothing in a low first product.
    if tiling.kind == "persistent" and (tiling.heights > 1 or (product == "up" and m < 64)):
        return False
    fits = (m + n) * k * 2 * tiling.stages < SHARED_MEMORY and (tiling.stages < 6 or tiling.warps == 8)
    return fits and min(rows, 128) / 2 < m <= max(16, 4 * rows)


def _has_few_slots(shape: Shape) -> bool:
    """Vectors read an expert's weights once for each of its slots."""
    tokens = power_of_two_from(shape["tokens"])
    is_few = tokens == 1 or (tokens <= 16 and local_slots(shape) <= min(64, shape["experts"]))
    # Or one token's winner would be lent to sizes at which it is far slower than the default.
    return is_few and _reread_bytes(shape) <= 2 * _CHEAP_TO_REREAD


def _suits_vectors(tiling: Tiling, product: str, shape: Shape) -> bool:
    """They read only along rows."""
    picks, depth = picks_and_depth(shape, product)
    per_thread = picks * tiling.n * tiling.k // (32 * tiling.warps)
    suits_tile = tiling.k <= max(256, depth) and (product == "down" or tiling.n > 1) and per_thread in (64, 128)
    return suits_tile and not shape["transposed"]


def default_tiles(shape: Shape, product: str = "up") -> Tiling:
    """Follows the winners on Hopper. A tile is about twice as high as the mean expert, as some get far more slots."""
    rows = local_slots(shape) / shape["experts"]
    if shape["dtype"] == "float32":
        return Tiling("tiles", 16 if rows <= 16 else 32, 64, 32, 4, 2)
    # A short product spends much of a tile's time on its first loads and its stores.
    is_short = product == "down" and shape["width"] <= (512 if rows < 128 else 1024)
    if rows < 8:
        return Tiling("persistent" if is_short else "tiles", 16, 64, 128, 4, 5)
    if rows < 16:
        return Tiling("persistent", 32, 64, 128, 4, 4) if is_short else Tiling("tiles", 32, 64, 128, 4, 5, 2)
    if rows < 64:
        return Tiling("tiles", 64, 128, 128, 4, 4, 3) if product == "up" else Tiling("tiles", 64, 128, 64, 4, 3, 3)
    if is_short:
        return Tiling("persistent", 128, 256, 64, 8, 4) if rows >= 128 else Tiling("persistent", 128, 128, 64, 4, 3)
    columns = 2 * shape["width"] if product == "up" else shape["hidden"]
    fills_gpu = shape["experts"] * (rows / 128 + 0.5) * columns / 256 >= 180
    return Tiling("tiles", 128, 256, 64, 8, 4, 2) if fills_gpu else Tiling("tiles", 128, 128, 64, 8, 3, 3)


def _default_vectors(shape: Shape, product: str) -> Tiling:
    """A thread has 64 values in flight."""
    picks, depth = picks_and_depth(shape, product)
    k = max(256, min(1024, 2048 // picks, power_of_two_from(depth + 1) // 2))
    n = max(1, min(16, 8192 // (picks * k)))
    return Tiling("vectors", 1, n, k, picks * n * k // 2048, 1)


def _default(shape: Shape) -> Config:
    is_quantised = weights_of(shape) != UNQUANTISED
    vectors = moe_quantised.default_for_few if is_quantised else _default_vectors
    up, down = (vectors(shape, product) for product in PRODUCTS)
    if _reread_bytes(shape) <= _CHEAP_TO_REREAD and _suits(up, "up", shape):
        return config_of(up, down)
    tiles = moe_quantised.default_tiles if is_quantised else default_tiles
    return config_of(tiles(shape, "up"), tiles(shape, "down"))


SPACE = Space([*grids_of(_TILINGS), *grids_of(moe_quantised.TILINGS)], _default, _constraint)
