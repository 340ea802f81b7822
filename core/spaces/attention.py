"""The configs of attention."""

from tiletune.core.grids import Grid
from tiletune.core.spaces.schedules import KINDS
from tiletune.core.spaces.space import Space
from tiletune.core.values import Config, Shape

_BOTH = [False, True]
_COMMON: Grid = {"TMA": _BOTH, "PACK": _BOTH, "schedule": KINDS, "num_stages": [2, 3]}
# Its other keys are for the plain kernel, which runs where the warp-specialised one cannot.
SPECIALISED: Config = {
    "TILE_M": 128,
    "TILE_N": 128,
    "num_warps": 8,
    "TMA": True,
    "PACK": False,
    "schedule": "lpt",
    "num_stages": 2,
    "SPECIALISE": True,
}
_GRIDS: list[Grid] = [
    {"TILE_M": [16], "TILE_N": [16, 32], "num_warps": [1], **_COMMON},
    {"TILE_M": [32], "TILE_N": [16, 32], "num_warps": [2], **_COMMON},
    {"TILE_M": [64], "TILE_N": [32, 64, 128], "num_warps": [4], **_COMMON},
    {"TILE_M": [128], "TILE_N": [64, 128], "num_warps": [4, 8], **_COMMON},
    {name: [value] for name, value in SPECIALISED.items()},
    {name: [value] for name, value in SPECIALISED.items()} | {"STRIPS": [3]},
]
_SHORT = 128


def _constraint(config: Config, shape: Shape) -> bool:
    """Leaves out what cannot run, and what came near no winner in a sweep of a wider space on Hopper."""
    tile_m, tile_n, block = config["TILE_M"], config["TILE_N"], shape["block"]
    if "SPECIALISE" in config:
        # A third strip leaves each group too few registers for a larger head or a causal mask.
        suits_strips = "STRIPS" not in config or (shape["headdim"] == 64 and not shape["causal"])
        return bool(shape["lengths"] == "equal" and not block and suits_strips)
    # A tile lies in one block of one head's layout, so that it never reads a key that the layout excludes.
    if (block and max(tile_m, tile_n) > block) or (config["PACK"] and (block or shape["group"] == 1)):
        return False
    if tile_m == 32 and config == low_tiles(shape):
        return True
    usual = min(block or 64, 64)
    suits_length = max(tile_m, tile_n) <= 64 if shape["seqlen"] <= _SHORT else tile_m >= usual
    # The schedule hardly changes which tile is best, so the less promising ones are tried on one tile only.
    promising = ("varlen", "varlen_lpt") if shape["lengths"] == "packed" else ("single", "lpt")
    suits_schedule = config["schedule"] in promising or tile_m == tile_n == usual
    return bool(suits_length and suits_schedule and _suits_multiprocessor(config, shape["headdim"]))


def _suits_multiprocessor(config: Config, depth: int) -> bool:
    """Four warps hide the softmax only behind a second program, which must fit beside them."""
    tile_m, tile_n, stages = config["TILE_M"], config["TILE_N"], config["num_stages"]
    if config["num_warps"] == 8:
        return bool(stages == 3 or (depth, tile_n) == (128, 128))
    two_fit = (tile_m + 2 * tile_n * stages) * depth * 2 <= 112 * 1024
    return bool(two_fit and (tile_m * depth < 128 * 128 or config["TMA"]))


def _default(shape: Shape) -> Config:
    """Modest tiles, which fit in 64 KiB of shared memory."""
    tile_m, is_short = min(shape["block"] or 64, 64), shape["seqlen"] <= _SHORT
    plain, longest_first = ("varlen", "varlen_lpt") if shape["lengths"] == "packed" else ("single", "lpt")
    return {
        "TILE_M": tile_m,
        "TILE_N": min(tile_m, 32 if is_short or shape["headdim"] == 128 else 64),
        "num_warps": tile_m // 16,
        "TMA": False,
        "PACK": is_short and shape["group"] > 1 and not shape["block"],
        "schedule": longest_first if shape["causal"] and not is_short else plain,
        "num_stages": 2 if is_short else 3,
    }


def low_tiles(shape: Shape) -> Config:
    """The default with tiles so low that every NVIDIA card multiplies them with Ampere's instruction."""
    tile = min(shape["block"] or 32, 32)
    return _default(shape) | {"TILE_M": tile, "TILE_N": tile, "num_warps": tile // 16}


SPACE = Space(_GRIDS, _default, _constraint)
