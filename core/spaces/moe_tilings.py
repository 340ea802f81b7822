"""What the MoE layer's configs are made of: a `Tiling` for each product, with names that begin `up_` or `down_`."""

import math
from typing import NamedTuple, TypeAlias

from tiletune.core.grids import Grid, cross
from tiletune.core.sizes import power_of_two_from
from tiletune.core.values import Config, Shape


class Tiling(NamedTuple):
    """A program multiplies `m` slots by `n` rows of an expert's weights, `k` columns at a time."""

    kind: str
    m: int
    n: int
    k: int
    warps: int
    stages: int
    heights: int = 1


PRODUCTS = ("up", "down")
VECTOR_KINDS = ("vectors", "scaled_vectors")
_NAMES = {product: [f"{product}_{name}" for name in Tiling._fields] for product in PRODUCTS}
PARTS = list(_NAMES.values())
Tilings: TypeAlias = list[tuple[list[str] | list[int], ...]]
"""Grids of the values of `Tiling`'s fields."""

UNQUANTISED = "unquantised"
WEIGHT_FORMATS = (UNQUANTISED, "fp8_block", "mxfp4")
MXFP4_BLOCK = 32
# The smaller ones are for widths per rank that are no multiple of 128.
FP8_BLOCKS = (128, 64, 32)
SHARED_MEMORY = 227 * 1024


def weights_of(shape: Shape) -> str:
    """A stored shape may leave the axis out."""
    return str(shape.get("weights", UNQUANTISED))


def fp8_block_of(shape: Shape) -> int:
    """As vLLM shards a checkpoint: on the largest blocks that divide both sizes."""
    common = math.gcd(FP8_BLOCKS[0], shape["hidden"], shape["width"])
    return common if common in FP8_BLOCKS else FP8_BLOCKS[0]


def tiling_of(config: Config, product: str) -> Tiling:
    return Tiling(*[config[name] for name in _NAMES[product]])


def config_of(up: Tiling, down: Tiling) -> Config:
    return dict(zip(_NAMES["up"] + _NAMES["down"], up + down, strict=True))


def grids_of(tilings: Tilings) -> list[Grid]:
    """Every tiling of the first product with every one of the second."""
    return cross(*([dict(zip(names, values, strict=True)) for values in tilings] for names in PARTS))


def picks_and_depth(shape: Shape, product: str) -> tuple[int, int]:
    """How many slots a program of a vector kind has room for, and the columns of their weights."""
    return (1, shape["hidden"]) if product == "up" else (power_of_two_from(shape["topk"]), shape["width"])


def local_slots(shape: Shape) -> float:
    """The local ones, at the top of the shape's bucket."""
    ranks = power_of_two_from(int(1 / shape["local_share"]) + 1) // 2
    return float(power_of_two_from(shape["tokens"]) * shape["topk"] / ranks)
