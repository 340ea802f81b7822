"""The one place where a kernel is declared tunable."""

import contextlib
import math
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from tiletune.client import hooks
from tiletune.client.kernel import unaligned_shape
from tiletune.compat.compiler_settings import build_of
from tiletune.core import grids
from tiletune.core.axes import Axis
from tiletune.core.caching import cached
from tiletune.core.code_hash.digest import code_hash, hashed_code
from tiletune.core.devices import Device
from tiletune.core.errors import BadInput, TiletuneError
from tiletune.core.kernel_spec import KernelSpec
from tiletune.core.records import Build, Fault
from tiletune.core.values import Config, Shape, canonical, describe

if TYPE_CHECKING:
    from tiletune.core.tasks import Inputs


class Tolerance(NamedTuple):
    """Floats pass where |result - reference| <= atol + rtol * |reference|. Integers must be equal."""

    atol: float
    rtol: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Tunable:
    """Declares an operation for tuning: its shapes, configs, launcher and reference. Pass it to `register`.

    The launcher may run several Triton kernels. It runs again if Triton refuses one, so only the last may write to the
    inputs. `examples/scale.py` declares a small one.

    Raises:
        BadInput: `space` is not a list of dicts that give each parameter a list of JSON scalars, or `parts` does
            not hold each parameter once.
    """

    name: str
    summary: str = ""
    axes: Sequence[Axis]
    check_shape: Callable[[Shape], None] = lambda shape: None
    """Raises ValueError if the axes do not fit each other."""
    interchangeable_dtypes: Sequence[Sequence[str]] = ()
    """Groups of dtypes of one width, such as `[("float16", "bfloat16")]`. It vouches that a config which is right in
    one of a group is right in the others, which may then borrow its winners."""

    space: Sequence[grids.Grid]
    """The union of these grids, so that each algorithm can have parameters of its own."""
    parts: Sequence[Sequence[str]] = ()
    """Groups of parameters whose effects on the time are independent. Each is searched with the others held fixed."""
    constraint: Callable[[Config, Shape], bool] = lambda config, shape: True
    """Any config that passes must give the right answer for the shape."""
    default: Callable[[Shape], Config]
    shortlist: Callable[[Shape], Sequence[Config]] | None = None
    """The configs to search, where that is only a part of the space. Imported hints may come from all of it."""
    baseline: Callable[[Shape, Device], Config] | None = None
    """What runs on a device without tiletune, if that is not the default. A winner has to beat it instead."""

    make_inputs: Callable[[Shape, Any], Sequence[Any]]
    """Takes a shape and a torch device; draws from torch's generator, which the tuner seeds."""
    launch: Callable[..., Any]
    """`launch(config, *inputs)` returns tensors, which may be nested in tuples, dicts or dataclasses."""
    reference: Callable[..., Any]
    """`reference(*inputs)` returns the same structure."""
    tolerance: Callable[[Shape], Tolerance]
    mutates: Sequence[int] = ()
    """Positions of the inputs that `launch` writes to."""

    bytes: Callable[[Shape], float]
    flops: Callable[[Shape], float]
    cache: Literal["cold", "warm"] = "cold"
    """Whether the inputs are in L2 when real programs launch it."""
    suites: Mapping[str, Sequence[grids.Grid]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.space, Mapping) or not all(isinstance(grid, Mapping) for grid in self.space):
            raise BadInput(f"the space of kernel {self.name!r} must be a list of dicts")
        for grid in self.space:
            for name, values in grid.items():
                if isinstance(values, str) or not isinstance(values, Sequence):
                    raise BadInput(f"parameter {name!r} of kernel {self.name!r} must have a list of values")
                self._check_scalars(name, values)
        if self.parts:
            self._check_parts()

    @property
    def module(self) -> str:
        return self.launch.__module__

    @cached
    def spec(self) -> KernelSpec:
        groups: Any = self.interchangeable_dtypes  # The spec checks them, and makes tuples of them.
        return KernelSpec(self.name, tuple(self.axes), self.summary, groups)

    @property
    def build(self) -> Build:
        """Follows changes to the constants, rewritten source and the compiler's settings."""
        code = vars(self).get("_code")
        if code is None or code.is_stale():
            code = vars(self)["_code"] = hashed_code(self.launch, supplier=self.make_inputs)
        return build_of(code.digest)

    @cached
    def check_hash(self) -> str:
        """A hash of the code that judges a config."""
        return code_hash(self.reference, self.make_inputs)

    def check_of(self, shape: Shape) -> str:
        """Changes with whatever judges a config on this shape."""
        atol, rtol = self.tolerance(shape)
        # Updates in place get a check of their own, which earlier verdicts lack.
        return f"{self.check_hash}/{atol:g}/{rtol:g}/{list(self.mutates)}{'/updates' if self.mutates else ''}"

    def stands_by(self, fault: Fault) -> bool:
        """Whether the fault was found with today's reference and tolerance."""
        return fault.check == self.check_of(self.spec.shape(fault.problem.shape))

    def traffic(self, shape: Shape) -> tuple[float, float]:
        """Bytes and FLOPs."""
        with calling_declaration(self):
            return float(self.bytes(shape)), float(self.flops(shape))

    @property
    def has_inputs(self) -> bool:
        return True

    @property
    def graphs_hold_config(self) -> bool:
        return False

    def note_lookup(self, shape: Shape) -> None:
        if hooks.observer is not None:
            hooks.observer.looked_up(self, shape)

    def parse_shape(self, values: Mapping[str, object]) -> Shape:
        shape = self.spec.shape(values)
        with calling_declaration(self):
            try:
                self.check_shape(shape)
            except ValueError as error:
                raise BadInput(f"bad shape for kernel {self.name!r}: {error}") from error
        return shape

    def inputs(self, shape: Shape, seed: int) -> list["Inputs"]:
        from tiletune.core.tasks import Generated

        shapes, code = (shape, unaligned_shape(self, shape)), (self.build, self.check_hash)
        return [Generated(self.name, each, self.cache, code=code, seed=seed + at) for at, each in enumerate(shapes)]

    def shape_probe(self, axes: Mapping[str, object]) -> None:
        return None

    def launch_example(self, shape: Shape, device: Any) -> None:
        from tiletune.client import runtime

        runtime.launch(self, shape, device, None, *self.make_inputs(shape, device))

    def rejection(self, config: Config, shape: Shape) -> str | None:
        if self.allows(config, shape):
            return None
        if grids.contains(self.space, config):
            return "it fails the kernel's constraint for this shape"
        return "it is not in the kernel's space"

    def allows(self, config: Config, shape: Shape) -> bool:
        return (grids.contains(self.space, config) and self.constraint(config, shape)) or config == self.default(shape)

    def configs(self, shape: Shape) -> list[Config]:
        """Every config for a shape, the default first. With `parts`, those that differ from it in a single part."""
        default, space = self.default(shape), self.space
        for name, value in default.items():
            self._check_scalars(name, [value])
        if self.parts:
            if not (grids.contains(space, default) and self.constraint(default, shape)):
                raise BadInput(
                    f"kernel {self.name!r} has parts, so its default must be in its space and pass its constraint; "
                    f"{describe(default)} does not for {describe(shape)}"
                )
            space = [grid for part in self.parts for grid in grids.varying(self.space, default, part)]
        if self.shortlist is None:
            candidates = [default, *(c for c in grids.expand(space) if self.constraint(c, shape))]
        else:
            candidates = [default, *(c for c in self.shortlist(shape) if self.allows(c, shape))]
        return list({canonical(config): config for config in candidates}.values())

    def _check_parts(self) -> None:
        if self.shortlist or self.baseline:
            raise BadInput(f"kernel {self.name!r} has parts, so it can have neither a shortlist nor a baseline")
        if not isinstance(self.parts, list | tuple) or not all(
            isinstance(part, list | tuple) and part and all(isinstance(name, str) for name in part)
            for part in self.parts
        ):
            raise BadInput(f"the parts of kernel {self.name!r} must be lists of parameter names, and none may be empty")
        listed, known = Counter(name for part in self.parts for name in part), {n for grid in self.space for n in grid}
        if unknown := sorted(listed.keys() - known):
            raise BadInput(f"a part of kernel {self.name!r} names {unknown[0]!r}, which is not in its space")
        for name in sorted(known):
            if listed[name] != 1:
                raise BadInput(
                    f"parameter {name!r} of kernel {self.name!r} must be in exactly one part, not in {listed[name]}"
                )

    def _check_scalars(self, name: str, values: Sequence[object]) -> None:
        for value in values:
            if not (
                value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))
            ):
                raise BadInput(f"parameter {name!r} of kernel {self.name!r} has the value {value!r}; use JSON scalars")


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
