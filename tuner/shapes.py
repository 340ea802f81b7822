"""Which shapes of a kernel can be tuned here, and which ones to check besides."""

import contextlib
import traceback
from collections.abc import Iterator, Mapping

from tiletune.client.registry import Declared
from tiletune.client.tunable import Tunable
from tiletune.core import grids
from tiletune.core.devices import INTERPRETER, Device
from tiletune.core.errors import BadInput, TiletuneError
from tiletune.core.values import Shape, describe

INTERPRETER_BYTES = 2**26
_INTERPRETER_FLOPS = 2**32


@contextlib.contextmanager
def calling_declaration(tunable: Tunable) -> Iterator[None]:
    """Turns a mistake in a declaration's own functions into one message."""
    try:
        yield
    except TiletuneError:
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})"
        raise BadInput(f"the declaration of kernel {tunable.name!r} failed with {cause}; correct it") from error


def valid_shape(tunable: Declared, values: Mapping[str, object]) -> Shape:
    shape = tunable.spec.shape(values)
    if not isinstance(tunable, Tunable):
        return shape
    with calling_declaration(tunable):
        try:
            tunable.check_shape(shape)
        except ValueError as error:
            raise BadInput(f"bad shape for kernel {tunable.name!r}: {error}") from error
    return shape


def suite_shapes(tunable: Declared, suite: str) -> list[Shape]:
    return [valid_shape(tunable, values) for values in grids.expand(tunable.suites.get(suite, ()))]


def check_fits(tunable: Tunable, shape: Shape, device: Device, memory: int) -> None:
    """Refuses what cannot fit even in an empty GPU, before anything is allocated."""
    with calling_declaration(tunable):
        size, flops = float(tunable.bytes(shape)), float(tunable.flops(shape))
    subject = f"{tunable.name} {describe(shape)}"
    if device == INTERPRETER and (size > INTERPRETER_BYTES or flops > _INTERPRETER_FLOPS):
        raise BadInput(f"{subject} is too big for Triton's interpreter; tune it on a GPU, or tune a smaller shape")
    if 2 * size > memory:
        raise BadInput(
            f"{subject} is too big for {device.name}: tuning it takes at least {2 * size / 2**30:,.0f} GiB, and the "
            f"GPU has {memory / 2**30:,.0f} GiB; tune a smaller shape"
        )


def unaligned_shape(tunable: Declared, shape: Shape) -> Shape:
    """A shape of the same bucket whose varying sizes are odd where the kernel allows it, so that masks matter."""
    twin = dict(shape)
    for axis in tunable.spec.axes:
        if axis.bucketed and axis.kind == "int" and shape[axis.name] % (2 * axis.multiple_of) == 0:
            try:
                smaller = valid_shape(tunable, {**twin, axis.name: shape[axis.name] - axis.multiple_of})
            except BadInput:
                continue
            if axis.bucket(smaller[axis.name]) == axis.bucket(shape[axis.name]):
                twin = smaller
    return twin
