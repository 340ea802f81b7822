"""The configs of routing."""

from tiletune.core.grids import Grid
from tiletune.core.sizes import ceil_div, power_of_two_from
from tiletune.core.spaces.space import Space
from tiletune.core.values import Config, Shape

_WARPS = [1, 2, 4, 8, 16]
_BLOCKS: Grid = {"BLOCK": [2, 4, 8, 16, 32, 64, 128, 256], "num_warps": _WARPS, "PLACE_WARPS": _WARPS}
_GRIDS: list[Grid] = [
    {"LAUNCHES": [1], "num_warps": _WARPS},
    {"LAUNCHES": [2], **_BLOCKS},
    {"LAUNCHES": [3], **_BLOCKS, "SORT": [False, True]},
]


def _padded(shape: Shape) -> tuple[int, int, int]:
    return power_of_two_from(shape["tokens"]), power_of_two_from(shape["experts"]), power_of_two_from(shape["topk"])


def _can_pick(shape: Shape, block: int, warps: int) -> bool:
    """Larger tiles spill from registers and take long to compile, and smaller ones leave threads idle."""
    _, experts, picks = _padded(shape)
    threads, logits, table = 32 * warps, block * experts, ceil_div(block * picks, 32) * experts
    most_keys = 64 if shape["dtype"] == "float32" else 128
    fits = logits <= threads * most_keys and block * picks <= threads * 4 and table <= min(threads * 32, 8192)
    return fits and (warps == 1 or logits >= 4 * threads)


def _constraint(config: Config, shape: Shape) -> bool:
    tokens, experts, picks = _padded(shape)
    if config["LAUNCHES"] == 1:
        return _can_pick(shape, tokens, config["num_warps"])
    block, threads = config["BLOCK"], 32 * config["PLACE_WARPS"]
    slots, counts = block * picks, ceil_div(tokens, block) * experts
    if block >= tokens or not _can_pick(shape, block, config["num_warps"]) or max(slots, experts // 4) > threads * 4:
        return False
    # Small blocks would make the count matrix take more than two bits per logit.
    is_lean = counts * (2 if config["LAUNCHES"] == 2 else 4) <= max(8192, tokens * experts // 4)
    if config["LAUNCHES"] == 2:
        # Every block sums the counts of all blocks, in 16 bits.
        is_quick = counts <= min(threads * 128, 2**14) and threads <= max(32, slots, counts // 8)
        return bool(is_lean and is_quick and tokens * picks <= 2**16)
    pays_to_sort = tokens * picks >= 2**16 and slots >= 32
    return bool(
        is_lean and counts >= 1024 and threads <= max(32, slots, experts) and (pays_to_sort or not config["SORT"])
    )


def _default(shape: Shape) -> Config:
    """Follows the winners on the H200."""
    tokens, experts, picks = _padded(shape)
    if tokens * experts <= 4096 and tokens * picks <= 128:
        return {"LAUNCHES": 1, "num_warps": max(1, tokens * experts // 1024, tokens * picks // 64)}
    block = min(max(8, tokens // 32), max(32, 2048 // experts))
    block = max(1, min(block, 8192 // experts, 256 // picks, 2**16 // (experts * picks)))
    warps = 16 if experts > 4096 else min(4, max(1, block * experts // 128))
    config: Config = {"LAUNCHES": 3, "BLOCK": block, "num_warps": warps, "PLACE_WARPS": warps, "SORT": False}
    if ceil_div(tokens, block) * experts <= 2**12 and tokens * picks <= 2**16:
        config = {"LAUNCHES": 2, "BLOCK": block, "num_warps": warps, "PLACE_WARPS": 2 if experts <= 128 else warps}
    # Small blocks leave too little for so many threads to place.
    return config if _constraint(config, shape) or experts > 128 else config | {"PLACE_WARPS": 1}


SPACE = Space(_GRIDS, _default, _constraint)
