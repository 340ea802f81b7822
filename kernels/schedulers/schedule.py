"""The host's side of a schedule: a grid, and the state that the kernel takes as one argument."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl

from tiletune.core.spaces.schedules import KINDS
from tiletune.kernels.schedulers.items import disguised
from tiletune.kernels.schedulers.totals import block_totals
from tiletune.kernels.shared.arguments import check_same_device, whole_number

_LARGEST_INDEX = 2**31 - 1
_LARGEST_OUTER_AXIS = 65535
_INTERPRETER_FACTS = 2, 2**20


class Schedule(NamedTuple):
    grid: tuple[int, int, int]
    state: tuple[Any, ...]
    """The argument of `count_items` and `work_item`. Its form is not public."""

    @property
    def programs(self) -> int:
        """A flat grid of this size gives the same order."""
        return self.grid[0] * self.grid[1] * self.grid[2]


def make_schedule(
    kind: str,
    device: torch.device | str | int,
    *,
    num_block: int | None = None,
    num_head: int = 1,
    num_batch: int = 1,
    seqlen_k: int | None = None,
    headdim: int | None = None,
    headdim_v: int | None = None,
    element_size: int = 2,
    tile_shape_mn: Sequence[int] | None = None,
    cu_seqlens: torch.Tensor | None = None,
    seqused: torch.Tensor | None = None,
    total_q: int | None = None,
    qhead_per_kvhead: int = 1,
    programs_per_sm: int = 1,
    sm_count: int | None = None,
    l2_bytes: int | None = None,
) -> Schedule:
    """Hands out every (block, head, batch) once. With lengths, it launches a small kernel; it never waits for one."""
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}")
    device = device if isinstance(device, torch.device) else torch.device(device)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    heads, batches = _size("num_head", num_head, 0), _size("num_batch", num_batch, 0)
    is_ragged = seqused is not None or cu_seqlens is not None
    tile_m, tile_n = _tile_shape(tile_shape_mn) if is_ragged or kind == "varlen_lpt" else (1, 1)

    if is_ragged:
        lengths = _checked_lengths(cu_seqlens, seqused, batches, device)
        rows, packed = _size("total_q", total_q, 0), _size("qhead_per_kvhead", qhead_per_kvhead, 1)
        blocks, sequences = (rows * packed + batches * (tile_m - 1)) // tile_m, min(batches, 1)
    else:
        blocks, sequences = _size("num_block", num_block, 0), batches
    if (tiles := blocks * heads * sequences) > _LARGEST_INDEX:
        raise ValueError(f"{tiles:,} tiles are more than a grid holds; use larger tiles, or split the batch")

    fitting = 0
    if kind.endswith("lpt"):
        depth = _size("headdim", headdim, 1) + _size("headdim_v", headdim if headdim_v is None else headdim_v, 0)
        cache = _facts(device)[1] if l2_bytes is None else _size("l2_bytes", l2_bytes, 0)
        keys = cache // (depth * _size("element_size", element_size, 1))
        if kind == "varlen_lpt":
            fitting = min(keys // tile_n, _LARGEST_INDEX)
        else:
            whole_heads = max(keys // max(_size("seqlen_k", seqlen_k, 0), 1), 1)
            fitting = min(1 << (whole_heads.bit_length() - 1), heads * sequences)

    grid = tiles, 1, 1
    if kind.startswith("persistent"):
        multiprocessors = _facts(device)[0] if sm_count is None else _size("sm_count", sm_count, 1)
        grid = min(tiles, multiprocessors * _size("programs_per_sm", programs_per_sm, 1)), 1, 1
    elif kind == "single" and max(heads, sequences) <= _LARGEST_OUTER_AXIS:
        grid = blocks, heads, sequences
    totals = block_totals(lengths, batches, rows, packed, tile_m, blocks) if is_ragged and tiles else None
    sizes = disguised(blocks), disguised(heads), disguised(batches), disguised(fitting)
    return Schedule(grid, (*_constants(kind, tile_m, tile_n), sizes, totals))


# For built-in kernels, whose host time counts. Not for lengths, whose values change.
remembered_schedule = functools.lru_cache(maxsize=4096)(make_schedule)


def check_lengths(name: str, lengths: torch.Tensor, count: int | None, device: torch.device) -> None:
    if not isinstance(lengths, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(lengths).__name__}")
    if lengths.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} has dtype {lengths.dtype}; use int32 or int64")
    if lengths.ndim != 1 or (lengths.shape[0] == 0 if count is None else lengths.shape[0] != count):
        expected = "batch + 1" if count is None else count
        raise ValueError(f"{name} must have shape [{expected}], not {list(lengths.shape)}")
    check_same_device(name, lengths, device)


def _checked_lengths(cu_seqlens: Any, seqused: Any, batches: int, device: torch.device) -> torch.Tensor:
    name, count = ("cu_seqlens", batches + 1) if seqused is None else ("seqused", batches)
    lengths: torch.Tensor = cu_seqlens if seqused is None else seqused
    check_lengths(name, lengths, count, device)
    return lengths


def _size(name: str, value: int | None, least: int) -> int:
    if value is None:
        raise ValueError(f"this schedule needs {name}")
    if type(value) is not int:
        value = int(whole_number(name, value))
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return value


def _tile_shape(shape: Sequence[int] | None) -> tuple[int, int]:
    if not isinstance(shape, Sequence) or len(shape) != 2:
        raise ValueError(f"this schedule needs tile_shape_mn, a tile's rows and columns, not {shape!r}")
    return _size("tile_shape_mn", shape[0], 1), _size("tile_shape_mn", shape[1], 1)


@functools.cache
def _constants(kind: str, tile_m: int, tile_n: int) -> tuple[Any, ...]:
    flags = kind.startswith("persistent"), kind.startswith("varlen"), kind.endswith("lpt")
    return tuple(map(tl.constexpr, (*flags, tile_m, tile_n)))


@functools.cache
def _facts(device: torch.device) -> tuple[int, int]:
    """Multiprocessors, and bytes of L2."""
    if device.type != "cuda":
        return _INTERPRETER_FACTS
    facts = torch.cuda.get_device_properties(device)
    return facts.multi_processor_count, facts.L2_cache_size
