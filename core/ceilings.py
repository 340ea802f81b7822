"""The yardstick kernels, whose rates are a device's ceilings."""

from tiletune.core.grids import Grid

SUITE = "ceilings"
COPY, MATMUL = "ceiling_copy", "ceiling_matmul"
SHAPES: dict[str, list[Grid]] = {
    # Several times any L2.
    COPY: [{"size": [2**27]}],
    MATMUL: [{"size": [4096], "dtype": ["bfloat16", "float16"]}],
}
