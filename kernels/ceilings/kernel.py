"""A plain copy. Inside a graph, `Tensor.copy_` is too slow to serve as a yardstick."""

import torch
import triton
import triton.language as tl

from tiletune.core.sizes import ceil_div
from tiletune.core.values import Config


@triton.jit
def _copy(source_ptr: tl.tensor, target_ptr: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target_ptr + offsets, tl.load(source_ptr + offsets, mask=offsets < size), mask=offsets < size)


def launch_copy(config: Config, source: torch.Tensor) -> torch.Tensor:
    target = torch.empty_like(source)
    _copy[(ceil_div(len(source), config["BLOCK"]),)](source, target, len(source), **config)
    return target
