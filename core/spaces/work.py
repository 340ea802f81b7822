"""Estimates the work that a config makes of a shape, for the fitted defaults to weigh."""

import math
from collections.abc import Callable
from typing import NamedTuple

from tiletune.core.sizes import ceil_div
from tiletune.core.values import Config, Shape

# TMA addresses only rows of whole 16-byte pieces, and the trials say nothing of the loads that replace it.
_TMA_MULTIPLE = 8
# Triton knows of a stride only whether this divides it, and otherwise loads one value at a time.
_VECTOR_MULTIPLE = 16
# Such sequences gain from lower tiles than were timed on enough shapes.
_SHORT = 128
_LAYOUT_DENSITY = 0.25
_MEAN_SHARE = {"equal": 1.0, "padded": 9 / 16, "packed": 1.0}
_LONGEST_SHARE = {"equal": 1.0, "padded": 1.0, "packed": 15 / 8}


class Work(NamedTuple):
    tiles: float
    tile_size: int
    """The sums that a program holds."""
    steps: float
    """Of a tile's loop, on average."""
    most_steps: float
    slow_share: float = 0.0
    """Of the steps, those that read short pieces of rows, or that need a mask."""
    blocks: float = 0.0
    """For each tile of a kernel that skips absent blocks, the steps that a full layout would take for those present."""
    unaligned_share: float = 0.0
    """Of a step's dense operands, the part that is loaded one value at a time."""

    def terms(self, multiprocessors: int, resident: int) -> tuple[float, ...]:
        """What a launch's time depends on, where `resident` programs share a multiprocessor."""
        share = self.tiles / multiprocessors
        in_a_row = max(self.most_steps, math.ceil(share / resident) * self.steps)
        steps = share * self.steps
        extras = steps * self.slow_share, max(share, 1) * self.blocks, max(steps, in_a_row) * self.unaligned_share
        return 1, steps, in_a_row, math.ceil(share), *extras


class Model(NamedTuple):
    kind: Callable[[Shape], str]
    """Shapes of one kind have the same configs, and share their weights."""
    work: Callable[[Config, Shape], Work | None]
    runs_as_timed: Callable[[Config, Shape], bool] = lambda config, shape: True


def _filled(shape: Shape, blocks: float) -> float:
    """The share of groups of so many adjacent blocks that have at least one."""
    density: float = shape["density"]
    return float(1 - (1 - density) ** blocks if shape["pattern"] in ("random", "heavy") else density)


def _product_kind(shape: Shape) -> str:
    return f"{'sdd' if shape['mode'] == 'sdd' else 'dsd and dds'}, block {shape['block']}"


def _uses_tma(config: Config) -> bool:
    return bool(config.get("TMA")) or "SPECIALISE" in config


def _can_address(config: Config, shape: Shape) -> bool:
    """Only the size that no layout covers can be odd, and it matters only along a tensor's rows."""
    first, second, result = shape["trans_a"], shape["trans_b"], shape["trans_c"]
    size, is_along_rows = {
        "sdd": ("k", not first or second),
        "dsd": ("n", not (second and result)),
        "dds": ("m", first or result),
    }[shape["mode"]]
    return not (_uses_tma(config) and is_along_rows and shape[size] % _TMA_MULTIPLE)


def _product(config: Config, shape: Shape) -> Work:
    return (_sparse_result if shape["mode"] == "sdd" else _dense_result)(config, shape)


def _sparse_result(config: Config, shape: Shape) -> Work:
    rows, columns, rows_short, gathers_short = shape["m"], shape["n"], shape["trans_a"], not shape["trans_b"]
    if shape["trans_c"] != ("BY_COLUMNS" in config):
        rows, columns, rows_short, gathers_short = columns, rows, gathers_short, rows_short
    block, height, width = shape["block"], config["TILE_M"], config["TILE_N"]
    filled, steps = _filled(shape, height / block), ceil_div(shape["k"], config["TILE_K"])
    # A band's last tile is half empty on average, and less so if it may be halved.
    spare = (1 - block / width) * (0.3 if config["HALVE"] or "SPECIALISE" in config else 0.5)
    per_band = max(columns * filled / width + spare, 1 - (1 - filled) ** (columns / block))
    gathers_by_tma = config["TMA"] and (width == block or "SPECIALISE" in config)
    along_k = height * (not (rows_short or config["TMA"])) + width * (not (gathers_short or gathers_by_tma))
    unaligned = along_k / (height + width) if shape["k"] % _VECTOR_MULTIPLE else 0
    tiles = shape["batch"] * ceil_div(rows, height) * per_band
    return Work(tiles, height * width, steps, steps, gathers_short, unaligned_share=unaligned)


def _dense_result(config: Config, shape: Shape) -> Work:
    rows, columns, reads_short = shape["m"], shape["n"], shape["trans_b"]
    if shape["mode"] == "dds":
        rows, columns, reads_short = columns, rows, not shape["trans_a"]
    block, width, blocks = shape["block"], config["TILE_N"], 0.0
    height, entry, step = config.get("TILE_M") or block, block, config["TILE_K"]
    if "SPECIALISE" in config:
        height, entry, step = 256 if block == 32 else 128, max(block, 64), 64
        blocks = shape["k"] * shape["density"] / step
    filled = fullest = _filled(shape, height * entry / block**2)
    if shape["pattern"] in ("random", "banded"):
        fullest += 2 * math.sqrt(filled * (1 - filled) * entry / shape["k"])
    else:
        fullest = 1
    tiles, steps = shape["batch"] * ceil_div(rows, height) * ceil_div(columns, width), shape["k"] / step
    unaligned = bool(columns % _VECTOR_MULTIPLE) and not (reads_short or _uses_tma(config))
    return Work(tiles, height * width, steps * filled, steps * min(fullest, 1), reads_short, blocks, unaligned)


def _attention(config: Config, shape: Shape) -> Work | None:
    # The terms do not see the order of tiles, so a schedule for ragged batches could win on equal ones by chance.
    if shape["seqlen"] <= _SHORT or (config["schedule"].startswith("varlen") and shape["lengths"] == "equal"):
        return None
    height, width, density = config["TILE_M"], config["TILE_N"], _LAYOUT_DENSITY if shape["block"] else 1
    height = height // 2 * config.get("STRIPS", 2)
    length, longest = (shape["seqlen"] * shares[shape["lengths"]] for shares in (_MEAN_SHARE, _LONGEST_SHARE))
    steps = math.ceil(length / width) * density
    return Work(
        tiles=shape["batch"] * shape["heads"] * math.ceil(length / height),
        tile_size=height * (width + shape["headdim"]),
        steps=(steps + height / width) / 2 if shape["causal"] else steps,
        most_steps=math.ceil(longest / width) * density,
        slow_share=shape["causal"],
    )


MODELS = {
    "attention": Model(lambda shape: f"head size {shape['headdim']}", _attention),
    "blocksparse": Model(_product_kind, _product, _can_address),
}
