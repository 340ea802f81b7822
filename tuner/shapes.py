"""Which shapes of a kernel can be tuned here, and which ones to check besides."""

from collections.abc import Mapping

from tiletune.client.declaration import Tunable
from tiletune.core import grids
from tiletune.core.device import INTERPRETER, Device
from tiletune.core.errors import BadInput
from tiletune.core.values import Shape, describe

_INTERPRETER_BYTES = 2**26
_INTERPRETER_FLOPS = 2**32


def valid_shape(tunable: Tunable, values: Mapping[str, object]) -> Shape:
    shape = tunable.spec.shape(values)
    try:
        tunable.check_shape(shape)
    except ValueError as error:
        raise BadInput(f"bad shape for kernel {tunable.name!r}: {error}") from error
    return shape


def suite_shapes(tunable: Tunable, suite: str) -> list[Shape]:
    return [valid_shape(tunable, values) for values in grids.expand(tunable.suites.get(suite, ()))]


def check_fits(tunable: Tunable, shape: Shape, device: Device, memory: int) -> None:
    """Refuses what cannot fit even in an empty GPU, before anything is allocated."""
    size, subject = tunable.bytes(shape), f"{tunable.name} {describe(shape)}"
    if device == INTERPRETER and (size > _INTERPRETER_BYTES or tunable.flops(shape) > _INTERPRETER_FLOPS):
        raise BadInput(f"{subject} is too big for Triton's interpreter; tune it on a GPU, or tune a smaller shape")
    if 2 * size > memory:
        raise BadInput(
            f"{subject} is too big for {device.name}: tuning it takes at least {2 * size / 2**30:,.0f} GiB, and the "
            f"GPU has {memory / 2**30:,.0f} GiB; tune a smaller shape"
        )


def awkward_twin(tunable: Tunable, shape: Shape) -> Shape:
    """A shape of the same bucket whose varying sizes are odd where the kernel allows it, so that masks matter."""
    twin = dict(shape)
    for axis in tunable.axes:
        if axis.bucketed and axis.kind == "int" and shape[axis.name] % (2 * axis.multiple_of) == 0:
            try:
                smaller = valid_shape(tunable, {**twin, axis.name: shape[axis.name] - axis.multiple_of})
            except BadInput:
                continue
            if axis.bucket(smaller[axis.name]) == axis.bucket(shape[axis.name]):
                twin = smaller
    return twin
