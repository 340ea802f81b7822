"""The yardsticks are declared as kernels, so that they are checked, timed, stored and queued as any other."""

import torch

from tiletune.client import Axis, Tolerance, Tunable, register
from tiletune.core import ceilings
from tiletune.core.spaces.ceilings import COPY_SPACE, MATMUL_SPACE
from tiletune.core.values import Shape
from tiletune.kernels.ceilings.kernel import launch_copy
from tiletune.kernels.shared.arguments import DTYPES, ROUNDING


def _factors(shape: Shape, device: torch.device) -> list[torch.Tensor]:
    """Scaled so that the product's elements are about 1."""
    size, dtype = shape["size"], DTYPES[shape["dtype"]]
    return [torch.randn(size, size, device=device).mul_(size**-0.25).to(dtype) for _ in range(2)]


COPY = register(
    Tunable(
        name=ceilings.COPY,
        summary="A yardstick: the bandwidth of copying fp32 elements",
        axes=[Axis("size", ranged=True)],
        space=COPY_SPACE.grids,
        default=COPY_SPACE.default,
        make_inputs=lambda shape, device: [torch.randn(shape["size"], device=device)],
        launch=launch_copy,
        reference=lambda source: source.clone(),
        tolerance=lambda shape: Tolerance(atol=0, rtol=0),
        bytes=lambda shape: 8 * shape["size"],
        flops=lambda shape: 0,
        suites={ceilings.SUITE: ceilings.SHAPES[ceilings.COPY]},
    )
)

MATMUL = register(
    Tunable(
        name=ceilings.MATMUL,
        summary="A yardstick: the rate of torch's own dense matmul, which has nothing to tune",
        axes=[Axis("size", ranged=True), Axis("dtype", "dtype", choices=("float16", "bfloat16"))],
        space=MATMUL_SPACE.grids,
        default=MATMUL_SPACE.default,
        make_inputs=_factors,
        launch=lambda config, a, b: a @ b,
        reference=lambda a, b: a.float() @ b.float(),
        # By default torch lets its library add partial products in the inputs' precision.
        tolerance=lambda shape: Tolerance(atol=4 * ROUNDING[shape["dtype"]], rtol=ROUNDING[shape["dtype"]]),
        bytes=lambda shape: 6 * shape["size"] ** 2,
        flops=lambda shape: 2 * shape["size"] ** 3,
        suites={ceilings.SUITE: ceilings.SHAPES[ceilings.MATMUL]},
    )
)
