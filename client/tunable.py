"""The one place where a kernel is declared tunable."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tiletune.compat.compiler_settings import build_of
from tiletune.core import grids
from tiletune.core.axes import Axis
from tiletune.core.caching import cached
from tiletune.core.code_hash.digest import code_hash, hashed_code
from tiletune.core.errors import BadInput
from tiletune.core.kernel_spec import KernelSpec
from tiletune.core.records import Build, Fault
from tiletune.core.values import Config, Shape, canonical


class Tolerance(NamedTuple):
    """Floats pass where |result - reference| <= atol + rtol * |reference|. Integers must be equal."""

    atol: float
    rtol: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Tunable:
    name: str
    summary: str = ""
    axes: Sequence[Axis]
    check_shape: Callable[[Shape], None] = lambda shape: None
    """Raises ValueError if the axes do not fit each other."""

    space: Sequence[grids.Grid]
    """The union of these grids, so that each algorithm can have parameters of its own."""
    constraint: Callable[[Config, Shape], bool] = lambda config, shape: True
    """Any config that passes must give the right answer for the shape."""
    default: Callable[[Shape], Config]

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

    @property
    def module(self) -> str:
        return self.launch.__module__

    @cached
    def spec(self) -> KernelSpec:
        return KernelSpec(self.name, tuple(self.axes), self.summary)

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

    def allows(self, config: Config, shape: Shape) -> bool:
        return (grids.contains(self.space, config) and self.constraint(config, shape)) or config == self.default(shape)

    def configs(self, shape: Shape) -> list[Config]:
        """Every config for a shape, the default first."""
        candidates = [self.default(shape), *(c for c in grids.expand(self.space) if self.constraint(c, shape))]
        for name, value in candidates[0].items():
            self._check_scalars(name, [value])
        return list({canonical(config): config for config in candidates}.values())

    def _check_scalars(self, name: str, values: Sequence[object]) -> None:
        for value in values:
            if not (
                value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))
            ):
                raise BadInput(f"parameter {name!r} of kernel {self.name!r} has the value {value!r}; use JSON scalars")
