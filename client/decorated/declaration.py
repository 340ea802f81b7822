"""What `autotune`'s arguments say of a kernel: its name, axes, build, configs and checks."""

import dataclasses
import hashlib
import inspect
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

from tiletune.client.code_hash import code_hash
from tiletune.client.decorated import dtypes, space
from tiletune.core import grids
from tiletune.core.axes import Axis
from tiletune.core.caching import cached
from tiletune.core.errors import BadInput
from tiletune.core.limits import check_name
from tiletune.core.records import AGAINST_DEFAULT, Build
from tiletune.core.spec import LOOKUP_PARAMETERS, KernelSpec
from tiletune.core.values import Config, Shape, canonical

Arguments = dict[str, Any]
"""A launch's arguments by name."""

_TAKEN = LOOKUP_PARAMETERS | {dtypes.DTYPE.name, dtypes.OTHER_DTYPES.name}


@dataclass(frozen=True)
class Extras:
    """The arguments of `autotune` that Triton's does not have."""

    name: str | None = None
    ranged: Sequence[str] = ()
    axes: Mapping[str, Callable[[Arguments], Any]] = dataclasses.field(default_factory=dict)
    default: Any = None
    reference: Callable[[Arguments], Any] | None = None
    compare: Mapping[str, Callable[[Any], Any] | None] = dataclasses.field(default_factory=dict)
    atol: float | None = None
    rtol: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.ranged, str):
            raise BadInput(f"`ranged` must be a list of names, such as [{self.ranged!r}]")
        if not isinstance(self.axes, Mapping) or not all(map(callable, self.axes.values())):
            raise BadInput("`axes` must map names to functions of the kernel's arguments")
        if self.reference is not None and not callable(self.reference):
            raise BadInput("`reference` must be a function of the kernel's arguments")
        if not isinstance(self.compare, Mapping) or not all(f is None or callable(f) for f in self.compare.values()):
            raise BadInput("`compare` must map arguments to functions of a tensor, or to None")
        for what, value in (("atol", self.atol), ("rtol", self.rtol)):
            if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
                raise BadInput(f"`{what}` must be a number of at least 0, not {value!r:.60}")


class Decorated:
    """`autotuner` is the object that programs launch. Its `configs` are read anew, as libraries replace them."""

    suites: Mapping[str, Sequence[grids.Grid]] = MappingProxyType({})

    def __init__(self, autotuner: Any, extras: Extras, default_config: Any) -> None:
        self.autotuner, self.extras, self.default_config = autotuner, extras, default_config
        self.workload: Callable[..., Any] | None = None
        self.heuristics, self.function = _unwrap(autotuner.fn)
        self.computed = {name for name, _ in self.heuristics}
        self.module = _module_of(self.function.fn)
        self.name = default_name(self.function.fn) if extras.name is None else extras.name
        check_name("a kernel's name", self.name)
        self.parameters = inspect.signature(self.function.fn).parameters
        if any(each.kind is each.VAR_POSITIONAL for each in self.parameters.values()):
            raise BadInput(f"kernel {self.name!r} takes *args, which tiletune cannot replay; pass them as one tuple")
        self.variables = [name for name, each in self.parameters.items() if "constexpr" not in str(each.annotation)]
        self.defaults = {name: p.default for name, p in self.parameters.items() if p.default is not p.empty}

        # A key that the config or a heuristic supplies is never among a launch's arguments.
        supplied = self.computed.union(*(config.all_kwargs() for config in autotuner.configs))
        keys = [key for key in dict.fromkeys(autotuner.keys) if key in self.parameters and key not in supplied]
        self.keys = {key: f"{key}_" if key in _TAKEN else key for key in keys}
        """Each key's axis."""
        if strays := [name for name in extras.ranged if name not in keys]:
            raise BadInput(f"`ranged` of kernel {self.name!r} names {strays[0]!r}, which is not among its keys: {keys}")
        if strays := [name for name in extras.compare if name not in self.parameters]:
            raise BadInput(f"`compare` of kernel {self.name!r} names {strays[0]!r}, which is not an argument")
        axes = [_ranged(axis) if key in extras.ranged else Axis(axis, "any") for key, axis in self.keys.items()]
        self.spec = KernelSpec(self.name, (*axes, *map(_ranged, extras.axes), dtypes.DTYPE, dtypes.OTHER_DTYPES))

    @cached
    def build(self) -> Build:
        import triton

        heuristics = [function for _, function in self.heuristics]
        return Build(triton.__version__, code_hash(self.function.fn, *heuristics, undecorated=self.function.fn))

    @cached
    def check_source(self) -> str:
        """Changes with what judges a config."""
        extras = self.extras
        code = code_hash(extras.reference, *extras.compare.values())
        facts = [code, sorted(extras.compare), extras.atol, extras.rtol, extras.reference is None and self.default({})]
        digest = hashlib.sha256(canonical(facts).encode()).hexdigest()[:16]
        return digest if extras.reference else AGAINST_DEFAULT + digest

    @property
    def space(self) -> list[grids.Grid]:
        return [{name: [value] for name, value in self.values_of(each).items()} for each in self.autotuner.configs]

    def values_of(self, config: Any) -> Config:
        return space.values_of(config, self.computed)

    def compute(self, given: Arguments) -> Arguments:
        """The values of the heuristics under the decorator."""
        values: Arguments = {}
        for name, heuristic in self.heuristics:
            values[name] = heuristic(given | values)
        return values

    def allows(self, config: Config, shape: Shape) -> bool:
        """A pruning function needs a launch's arguments, so it has no say here."""
        return any(self.values_of(each) == config for each in self.autotuner.configs)

    def default(self, shape: Shape) -> Config:
        return self.values_of(self.default_config or self.autotuner.configs[0])

    def shape_of(self, arguments: Arguments) -> Shape:
        shape: Shape = {}
        for key, axis in self.keys.items():
            value = arguments.get(key)
            shape[axis] = self._size(axis, value) if key in self.extras.ranged else _fixed(value)
        for axis, measure in self.extras.axes.items():
            shape[axis] = self._size(axis, measure(arguments))
        passed = {name: arguments[name] for name in self.variables if name in arguments}
        return self.spec.shape(shape | dtypes.dtype_axes(passed))

    def _size(self, axis: str, value: Any) -> int:
        value = getattr(value, "value", value)  # A constexpr.
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise BadInput(
                f"axis {axis!r} of kernel {self.name!r} is ranged, so it must be a number, not {value!r:.60}"
            )
        return int(min(max(1, math.ceil(float(value))), self.spec.axis(axis).maximum))


def default_name(function: Callable[..., Any]) -> str:
    return space.shortened(f"{_module_of(function)}.{function.__qualname__}".replace(".<locals>", ""))


def _module_of(function: Callable[..., Any]) -> str:
    is_script = function.__module__ in ("__main__", "__mp_main__", None)
    return Path(function.__code__.co_filename).stem if is_script else function.__module__


def _unwrap(inner: Any) -> tuple[list[tuple[str, Callable[[Arguments], Any]]], Any]:
    """The heuristics under the decorator, outermost first, and the `triton.jit` function under them."""
    from triton.runtime.autotuner import Heuristics

    heuristics = []
    while type(inner) is Heuristics:
        heuristics += inner.values.items()
        inner = inner.fn
    if not inspect.isfunction(getattr(inner, "fn", None)):
        raise BadInput("only triton.heuristics may stand between autotune and triton.jit")
    return heuristics, inner


def _ranged(name: str) -> Axis:
    return Axis(name, ranged=True, bucketed=True)


def _fixed(value: Any) -> object:
    scalar = space.as_scalar(value)
    return "none" if scalar is None else scalar
