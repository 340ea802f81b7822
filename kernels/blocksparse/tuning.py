"""Block-sparse matmul's tuning declaration."""

import functools
import math

import torch

from tiletune.client import Axis, Tolerance, Tunable, register
from tiletune.core.spaces import fitted
from tiletune.core.spaces.blocksparse import SPACE
from tiletune.core.spaces.shapes import check_blocksparse
from tiletune.core.values import Shape
from tiletune.kernels.blocksparse.launcher import launch_product
from tiletune.kernels.blocksparse.layouts import PATTERNS, make_layout
from tiletune.kernels.blocksparse.plan import BLOCKS, MODES, Plan, make_plan
from tiletune.kernels.blocksparse.reference import product_fp64
from tiletune.kernels.blocksparse.suites import DENSITY_EDGES, SUITES
from tiletune.kernels.shared.arguments import DTYPE_AXIS, DTYPES, ROUNDING

# The axes that each mode's layout covers, and the option that transposes the sparse tensor.
_SPARSE = {"sdd": ("m", "n", "trans_c"), "dsd": ("m", "k", "trans_a"), "dds": ("k", "n", "trans_b")}


def _make_inputs(shape: Shape, device: torch.device) -> tuple[Plan, torch.Tensor, torch.Tensor, bool]:
    mode, block, batch = shape["mode"], shape["block"], shape["batch"]
    rows, columns = (size // block for size in _stored(shape, *_SPARSE[mode]))
    layout = make_layout(shape["pattern"], rows, columns, shape["density"])
    plan = make_plan(
        layout, shape["pattern"], block, mode, device, (shape["trans_a"], shape["trans_b"], shape["trans_c"])
    )

    def operand(own_mode: str) -> torch.Tensor:
        sizes = (plan.nnz, block, block) if mode == own_mode else (1, *_stored(shape, *_SPARSE[own_mode]))
        return torch.randn(batch, *sizes, dtype=DTYPES[shape["dtype"]], device=device)

    # Scaled so that results are near 1, which gives the absolute tolerance its meaning.
    is_even = mode != "sdd" and shape["pattern"] in ("random", "banded")
    terms = max(block, shape["k"] * shape["density"]) if is_even else shape["k"]
    return plan, operand("dsd").div_(math.sqrt(terms)), operand("dds"), shape["tf32"]


def _stored(shape: Shape, rows: str, columns: str, transposed: str) -> tuple[int, int]:
    return (shape[columns], shape[rows]) if shape[transposed] else (shape[rows], shape[columns])


def _tolerance(shape: Shape) -> Tolerance:
    # TF32 keeps 10 bits of each input. Otherwise only the fp32 sum errs, and matrix units round it towards zero.
    atol = 1e-2 if shape["tf32"] else 2e-5 * math.sqrt(max(1, shape["k"] / 256))
    return Tolerance(atol, rtol=ROUNDING[shape["dtype"]] + 1e-5)


def _bytes(shape: Shape) -> float:
    elements = sum(
        shape[rows] * shape[columns] * (shape["density"] if mode == shape["mode"] else 1)
        for mode, (rows, columns, _) in _SPARSE.items()
    )
    return float(shape["batch"] * elements * DTYPES[shape["dtype"]].itemsize)


BLOCKSPARSE = register(
    Tunable(
        name="blocksparse",
        summary="Matrix products with a block-sparse result (sdd), left (dsd) or right (dds) operand",
        axes=[
            Axis("mode", "text", choices=MODES),
            Axis("block", choices=BLOCKS),
            *(Axis(name, ranged=True, bucketed=True) for name in "mnk"),
            Axis("density", "float", ranged=True, bucketed=True, edges=DENSITY_EDGES, maximum=1),
            DTYPE_AXIS,
            Axis("batch", ranged=True, bucketed=True, default=1),
            *(Axis(name, "bool", default=False) for name in ("trans_a", "trans_b", "trans_c", "tf32")),
            Axis("pattern", "text", choices=PATTERNS, default="random"),
        ],
        check_shape=check_blocksparse,
        interchangeable_dtypes=[("float16", "bfloat16")],
        space=SPACE.grids,
        constraint=SPACE.constraint,
        default=SPACE.default,
        baseline=functools.partial(fitted.baseline, "blocksparse"),
        make_inputs=_make_inputs,
        launch=launch_product,
        reference=product_fp64,
        tolerance=_tolerance,
        bytes=_bytes,
        flops=lambda shape: 2 * shape["batch"] * shape["m"] * shape["n"] * shape["k"] * shape["density"],
        suites=SUITES,
    )
)
