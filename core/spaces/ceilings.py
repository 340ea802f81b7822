"""The configs of the yardstick kernels."""

from tiletune.core.spaces.space import Space

COPY_SPACE = Space(
    [{"BLOCK": [512, 1024, 2048, 4096], "num_warps": [4, 8]}], lambda shape: {"BLOCK": 1024, "num_warps": 4}
)
MATMUL_SPACE = Space([{"LIBRARY": ["torch"]}], lambda shape: {"LIBRARY": "torch"})
