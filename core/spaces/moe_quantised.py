"""The tilings of the MoE layer's products for block fp8 and MXFP4 weights."""

from tiletune.core.sizes import power_of_two_from
from tiletune.core.spaces.moe_tilings import SHARED_MEMORY, Tiling, Tilings, local_slots, picks_and_depth
from tiletune.core.values import Shape

KINDS = ("scaled", "scaled_persistent", "scaled_vectors")
TILINGS: Tilings = [
    (["scaled_vectors"], [1], [2, 4, 8, 16], [128, 256, 512, 1024, 2048, 4096], [1, 2, 4, 8, 16], [1], [1]),
    (["scaled", "scaled_persistent"], [16, 32, 64, 128], [64, 128, 256], [128, 256], [4, 8], [2, 3, 4, 6], [1, 2]),
    (["scaled"], [16], [32, 64], [128, 256], [2], [3, 4], [2]),
]


def suits(tiling: Tiling, product: str, shape: Shape) -> bool:
    kind, m, n, k, warps, stages, heights = tiling
    if kind == "scaled_vectors":
        return _suits_vectors(tiling, product, shape)
    is_fp8, rows = shape["weights"] == "fp8_block", local_slots(shape) / shape["experts"]
    if kind not in KINDS or (k > 128 and (is_fp8 or warps > 2)):
        return False
    if shape["dtype"] == "float32":
        return (kind, m, k, warps, stages, heights) == ("scaled", 16, 128, 4, 3, 1) and n < 256
    if warps == 2:  # These take Ampere's matrix instruction, which multiplies as few as 8 slots.
        return not is_fp8 and rows <= m
    # A persistent loop cannot branch on a tile's height, and pays only where the loop over the columns is short.
    if heights != (2 if kind == "scaled" and m > 16 else 1) or (kind != "scaled" and product == "up"):
        return False
    if kind != "scaled" and (n == 256 or not is_fp8):  # These would spill, or get their products serialised.
        return False
    # Each group of four warps takes at least 64 rows of the first operand, and a thread's sums fit its registers.
    if warps != (8 if n == 256 or m * n >= 128 * 128 else 4) and (is_fp8 or n != 128):
        return False
    # Decoding overlaps only with the products of another program, for which the pipeline must leave room.
    if not is_fp8 and stages not in ((2, 3) if m == 128 else (3, 4)):
        return False
    stage = (m + n) * k if is_fp8 else (2 * m + n // 2) * k
    return stage * stages < SHARED_MEMORY and min(rows, 64) / 2 < m <= max(16, 4 * rows)


def _columns_of_a_warp(shape: Shape) -> int:
    """A thread takes 16 bytes of a row."""
    return 512 if shape["weights"] == "fp8_block" else 1024


def _suits_vectors(tiling: Tiling, product: str, shape: Shape) -> bool:
    picks, depth = picks_and_depth(shape, product)
    fills_threads = picks * tiling.k == tiling.warps * _columns_of_a_warp(shape)
    is_narrowest = tiling.warps == 1 or tiling.k == 128
    return fills_threads and (tiling.k < 2 * depth or is_narrowest) and shape["dtype"] != "float32"


def default_for_few(shape: Shape, product: str) -> Tiling:
    """Follows the winners on Hopper."""
    (picks, depth), per_warp = picks_and_depth(shape, product), _columns_of_a_warp(shape)
    if product == "up":
        # A narrow expert has too few rows to fill the GPU with single warps.
        n, warps = (4, 2) if shape["width"] < 512 and depth > per_warp else (8, 1)
        return Tiling("scaled_vectors", 1, n, warps * per_warp, warps, 1)
    if shape["local_share"] < 0.5:  # Most of a token's threads would stand for other ranks' picks.
        return default_tiles(shape, product)
    k = max(128, per_warp // picks, min(4 * per_warp // picks, power_of_two_from(depth + 1) // 2))
    return Tiling("scaled_vectors", 1, 8 if shape["weights"] == "fp8_block" else 4, k, picks * k // per_warp, 1)


def default_tiles(shape: Shape, product: str) -> Tiling:
    """Follows the winners on Hopper. Small tiles in short pipelines let several programs share a multiprocessor."""
    rows = local_slots(shape) / shape["experts"]
    if shape["dtype"] == "float32":
        return Tiling("scaled", 16, 64, 128, 4, 3)
    m = 16 if rows < 8 else 32 if rows < 32 else 64
    heights = 1 if m == 16 else 2
    if shape["weights"] == "mxfp4":
        if rows >= 256:
            return Tiling("scaled", 128, 128, 128, 4, 3, 2)
        n, warps = (32, 2) if m == 16 else (128, 8) if m == 64 and product == "up" else (64, 4)
        return Tiling("scaled", m, n, 128, warps, 3, 2)
    if product == "up" and m == 16:
        return Tiling("scaled", 16, 64, 128, 4, 6 if shape["hidden"] > 4096 else 4)
    if product == "down" and shape["width"] <= 256:
        return Tiling("scaled_persistent", m, 128, 128, 4, 3)
    return Tiling("scaled", m, 128, 128, 4, 3, heights)
