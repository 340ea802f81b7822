"""The configs of SwiGLU."""

from tiletune.core.grids import Grid
from tiletune.core.sizes import power_of_two_from
from tiletune.core.spaces.space import Space
from tiletune.core.values import Config, Shape

_TILES: Grid = {
    "BLOCK": [128, 256, 512, 1024, 2048, 4096, 8192],
    "STREAM": [False, True],
    "num_warps": [1, 2, 4, 8, 16],
}
_GRIDS: list[Grid] = [
    {**_TILES, "STEPS": [1], "num_stages": [1]},
    {**_TILES, "STEPS": [2, 4], "num_stages": [1, 2, 3]},
]


def _constraint(config: Config, shape: Shape) -> bool:
    outputs_per_thread = config["BLOCK"] // (32 * config["num_warps"])
    # A program's maximum and atomic weigh less beside more outputs.
    most = 64 if shape.get("tracked") else 32
    return bool(2 <= outputs_per_thread <= most and config["num_stages"] <= config["STEPS"])


def _default(shape: Shape) -> Config:
    """Follows the winners on the H200. Short programs would wait to be launched, or for their turn at an atomic."""
    size = power_of_two_from(shape["rows"]) * shape["width"] // 2
    is_short = shape["tracked"] or shape["dtype"].startswith("float8")
    block = 512 if size < 2**19 else 4096 if is_short and size >= 2**21 else 1024
    return {"BLOCK": block, "STREAM": False, "num_warps": 4, "STEPS": 1, "num_stages": 1}


SPACE = Space(_GRIDS, _default, _constraint)
