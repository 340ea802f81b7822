"""The shapes of block-sparse matmul that are tuned by name."""

import itertools
import random
from collections.abc import Sequence
from typing import Any

from tiletune.core.grids import Grid
from tiletune.kernels.blocksparse.plan import BLOCKS, MODES

# Common densities (5%, 10%, 25%, 50%) lie mid-bucket, so that random layouts around one of them share a winner.
DENSITY_EDGES = (0.01, 0.03, 0.07, 0.15, 0.35, 0.7, 1.0)
# A layout's rows, the dimension that it does not cover, and its other side.
_VARIED_SIZES = [
    *[(1024, 1024, 1024), (2048, 2048, 2048), (512, 4096, 512), (1024, 256, 16384)],
    *[(4096, 64, 4096), (8192, 512, 2048), (2048, 8192, 1024), (8192, 2048, 8192)],
]


def _cubes(size: int, blocks: Sequence[int], densities: list[float], **others: Sequence[Any]) -> Grid:
    sizes = {"m": [size], "n": [size], "k": [size]}
    return {"mode": MODES, "block": blocks, **sizes, "density": densities, "dtype": ["bfloat16"], **others}


def _attention(length: int, depth: int, block: int) -> list[Grid]:
    """Causal attention over 32 heads: the scores, the weighted values, and the gradients of keys and of values."""
    rows = length // block
    shared = _cubes(length, [block], [(rows + 1) / (2 * rows)], batch=[32], pattern=["causal"])
    return [
        {**shared, "mode": ["sdd"], "k": [depth], "trans_b": [True]},
        {**shared, "mode": ["dsd"], "n": [depth], "trans_a": [False, True]},
        {**shared, "mode": ["dds"], "m": [depth], "trans_a": [True], "trans_c": [True]},
    ]


def _varied() -> list[Grid]:
    """For the fitted defaults. Densities, transposes and the two dense results take turns over sizes and blocks."""
    grids: list[Grid] = []
    for (row, (rows, free, terms)), (column, block) in itertools.product(enumerate(_VARIED_SIZES), enumerate(BLOCKS)):
        shared = _cubes(rows, [block], [(0.1, 0.25, 0.5)[(row + column) % 3]])
        is_dds, is_transposed = (row + column) % 2 == 1, (row + column // 2) % 2 == 1
        dense: Grid = {"mode": ["dds"], "m": [free]} if is_dds else {"mode": ["dsd"], "n": [free]}
        grids += [
            {**shared, **dense, "k": [terms], "trans_b" if is_dds else "trans_a": [is_transposed]},
            {**shared, "mode": ["sdd"], "n": [min(rows, terms)], "k": [free], "trans_b": [is_transposed]},
        ]
    return grids


def _of_models() -> list[Grid]:
    """For the fitted defaults too: a layer on a few tokens, three weights' gradients, and scores of attention."""
    grids: list[Grid] = []
    for column, block in enumerate(BLOCKS):
        shared = [_cubes(4096, [block], [(0.1, 0.25, 0.5)[(row + column) % 3]], mode=["sdd"]) for row in range(5)]
        grids += [
            {**shared[0], "mode": ["dds"], "m": [16], "trans_b": [True]},
            {**shared[1], "m": [2048], "n": [2048], "k": [8192], "trans_a": [True]},
            {**shared[2], "n": [1024], "k": [512], "trans_a": [True]},
            {**shared[3], "m": [256], "n": [1024], "k": [16384], "trans_a": [True]},
            {**shared[4], "batch": [16], "m": [2048], "n": [2048], "k": [128], "trans_b": [True]},
        ]
    return grids


def _irregular() -> list[Grid]:
    """For the fitted defaults too. Powers of two would never show them a last wave of tiles that is nearly empty."""
    draw, grids = random.Random(1).random, list[Grid]()
    for block, mode in itertools.product(BLOCKS, ["sdd", "dsd", "sdd", "dds"] * 4):
        batch = 1 if draw() < 0.75 else 3 + int(20 * draw())
        # Two sides have a layout, and one has none.
        one, two = (128 * round(2 ** (2.8 + (3.6 if batch == 1 else 1.7) * draw())) for _ in range(2))
        free = 8 * round(2 ** (3.5 + (5.5 if batch == 1 else 2) * draw()))
        m, n, k = {"sdd": (one, two, free), "dsd": (one, free, two), "dds": (free, one, two)}[mode]
        if (density := round(0.05 * 12 ** draw(), 2)) in DENSITY_EDGES:
            density = round(density - 0.001, 3)  # Else a whole number of blocks could lie in the next bucket.
        shared = _cubes(m, [block], [density], mode=[mode], batch=[batch], n=[n], k=[k])
        grids.append({**shared, "trans_a": [draw() < 0.3], "trans_b": [draw() < 0.3]})
    return grids


SUITES: dict[str, list[Grid]] = {
    "tiny": [_cubes(32, [16], [0.5], dtype=["float16"])],
    "starter": [_cubes(4096, [64], [0.25])],
    "pruned": [
        _cubes(4096, BLOCKS, [0.1, 0.25, 0.5]),
        # A linear layer, and the gradient of its weight.
        _cubes(4096, [64, 128], [0.25], mode=["dds"], trans_b=[True]),
        _cubes(4096, [64, 128], [0.25], mode=["sdd"], trans_a=[True], trans_c=[True]),
    ],
    "patterns": [
        _cubes(4096, [64], [65 / 128], pattern=["causal"]),
        _cubes(4096, [64], [0.1], pattern=["banded", "heavy"]),
    ],
    "varied": [*_varied(), *_of_models()],
    "irregular": _irregular(),
    "attention": [*_attention(2048, 64, 32), *_attention(4096, 128, 128)],
}
