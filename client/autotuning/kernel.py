"""What `autotune`'s arguments say of a kernel: its name, axes, build, configs and checks."""

import dataclasses
import hashlib
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from tiletune.client.autotuning import dtypes, space
from tiletune.client.autotuning.functions import digest_of
from tiletune.client.autotuning.naming import default_name, module_of
from tiletune.client.autotuning.workloads import check_given, run_workload
from tiletune.client.autotuning.wrappers import code_of, unwrap
from tiletune.client.kernel import unaligned_shape
from tiletune.compat.compiler_settings import build_of
from tiletune.core import grids
from tiletune.core.axes import Axis
from tiletune.core.caching import cached
from tiletune.core.code_hash.digest import HashedCode, code_hash, hashed_code
from tiletune.core.errors import BadInput
from tiletune.core.kernel_spec import LOOKUP_PARAMETERS, KernelSpec
from tiletune.core.limits import check_name
from tiletune.core.records import AGAINST_DEFAULT, Build, Fault
from tiletune.core.values import Config, Shape, canonical

if TYPE_CHECKING:
    from tiletune.core.tasks import Inputs

Arguments = dict[str, Any]
"""A launch's arguments by name."""

_TAKEN = LOOKUP_PARAMETERS | {dtypes.DTYPE.name, dtypes.OTHER_DTYPES.name}
# Raised whenever the tuner's checks change, so that it does not rely on the verdicts of earlier ones.
_CHECK_REVISION = 2


@dataclass(frozen=True)
class AutotuneOptions:
    """The arguments of `autotune` that Triton's does not have."""

    name: str | None = None
    ranged: Sequence[str] = ()
    axes: Mapping[str, Callable[[Arguments], Any]] = dataclasses.field(default_factory=dict)
    default: Any = None
    reference: Callable[[Arguments], Any] | None = None
    compare: Mapping[str, Callable[..., Any] | None] = dataclasses.field(default_factory=dict)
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


class AutotunedKernel:
    """`autotuner` is the object that programs launch, and `inner` what it decorates.

    Its `configs` are read anew, as libraries replace them.
    """

    suites: Mapping[str, Sequence[grids.Grid]] = MappingProxyType({})

    def __init__(self, autotuner: Any, inner: Any, own_options: AutotuneOptions, default_config: Any) -> None:
        self.autotuner, self.own_options, self.default_config = autotuner, own_options, default_config
        self.workload: Callable[..., Any] | None = None
        self.heuristics, self.wrapper, self.function = unwrap(inner)
        self.computed = {name for name, _ in self.heuristics}
        self.module = module_of(self.function.fn)
        self.name = default_name(self.function.fn) if own_options.name is None else own_options.name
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
        self.by_value = [*keys, *(name for name in self.parameters if name not in {*keys, *self.variables, *supplied})]
        """The arguments whose values may call for another config. A constant may be a function, for one."""
        self._listed_keys = list(autotuner.keys)
        self._code: HashedCode | None = None
        if strays := [name for name in own_options.ranged if name not in keys]:
            raise BadInput(f"`ranged` of kernel {self.name!r} names {strays[0]!r}, which is not among its keys: {keys}")
        if strays := [name for name in own_options.compare if name not in self.parameters]:
            raise BadInput(f"`compare` of kernel {self.name!r} names {strays[0]!r}, which is not an argument")
        axes = [_ranged(axis) if key in own_options.ranged else Axis(axis, "any") for key, axis in self.keys.items()]
        self.spec = KernelSpec(self.name, (*axes, *map(_ranged, own_options.axes), dtypes.DTYPE, dtypes.OTHER_DTYPES))

    def is_outdated(self, inner: Any) -> bool:
        """Whether the autotuner has been given another function, other heuristics or other keys."""
        heuristics, wrapper, function = unwrap(inner)
        is_other_code = function is not self.function or wrapper is not self.wrapper or heuristics != self.heuristics
        return is_other_code or list(self.autotuner.keys) != self._listed_keys

    @property
    def build(self) -> Build:
        if self._code is None or self._code.is_stale():
            heuristics = [function for _, function in self.heuristics]
            self._code = hashed_code(self.function, *heuristics, *code_of(self.wrapper), undecorated=self.function.fn)
        hooks = self._hooks()
        return build_of(_digest([self._code.digest, hooks]) if hooks else self._code.digest)

    @property
    def check_hash(self) -> str:
        """Changes with what judges a config."""
        return self._judge if self.own_options.reference else self._judge + _digest(self.default({}))

    def stands_by(self, fault: Fault) -> bool:
        """Whether the fault was found with today's reference and tolerance."""
        return fault.check.startswith(self._judge)

    @property
    def space(self) -> list[grids.Grid]:
        return [{name: [value] for name, value in each.items()} for each in self.configs({})]

    def configs(self, shape: Shape) -> list[Config]:
        """The default first. A pruning function needs a launch's arguments, so it has no say here."""
        listed = self.autotuner.configs
        return self.values_of_all(sorted(listed, key=lambda each: each is not self.default_config))

    def values_of(self, config: Any) -> Config:
        return self.values_of_all([config])[0]

    def values_of_all(self, configs: Iterable[Any]) -> list[Config]:
        """The build covers the hooks of the listed configs. Any other hook is named among the values."""
        described = [(space.values_of(each, self.computed), _hook_of(each)) for each in configs]
        if not any(hook for _, hook in described) and not any(each.pre_hook for each in self.autotuner.configs):
            return [values for values, _ in described]
        usual = self._listed_hooks()
        return [
            values if hook == usual.get(canonical(values)) else values | {"pre_hook": hook}
            for values, hook in described
        ]

    def compute(self, given: Arguments) -> Arguments:
        """The values of the heuristics under the decorator."""
        values: Arguments = {}
        for name, heuristic in self.heuristics:
            values[name] = heuristic(given | values)
        return values

    def rejection(self, config: Config, shape: Shape) -> str | None:
        return None if config in self.configs(shape) else "it is not in the kernel's space"

    @property
    def has_inputs(self) -> bool:
        return self.workload is not None

    @property
    def graphs_hold_config(self) -> bool:
        return True

    def note_lookup(self, shape: Shape) -> None:
        """Its launches are recorded, with their arguments."""

    def parse_shape(self, values: Mapping[str, object]) -> Shape:
        return self.spec.shape(values)

    def inputs(self, shape: Shape, seed: int) -> list["Inputs"]:
        return [self._from_workload(shape, seed), self._from_workload(unaligned_shape(self, shape), seed + 1)]

    def shape_probe(self, axes: Mapping[str, object]) -> "Inputs":
        return self._from_workload({name: self.spec.axis(name).parse(value) for name, value in axes.items()}, 0)

    def launch_example(self, shape: Shape, device: Any) -> None:
        run_workload(self, shape, device)

    def default(self, shape: Shape) -> Config:
        listed = self.autotuner.configs
        return self.values_of(next((each for each in listed if each is self.default_config), listed[0]))

    def shape_of(self, arguments: Arguments) -> Shape:
        shape: Shape = {}
        for key, axis in self.keys.items():
            value = arguments.get(key)
            shape[axis] = self._size(axis, value) if key in self.own_options.ranged else _fixed(value)
        for axis, measure in self.own_options.axes.items():
            shape[axis] = self._size(axis, measure(arguments))
        return self.spec.shape(shape | dtypes.dtype_axes(arguments, self.variables))

    @cached
    def _judge(self) -> str:
        own_options = self.own_options
        code = code_hash(own_options.reference, *own_options.compare.values())
        digest = _digest([code, sorted(own_options.compare), own_options.atol, own_options.rtol])
        return f"{'' if own_options.reference else AGAINST_DEFAULT}{digest}/{_CHECK_REVISION}/"

    def _from_workload(self, axes: Shape, seed: int) -> "Inputs":
        from tiletune.core.tasks import FromWorkload

        check_given(self, axes)
        return FromWorkload(self.name, axes, code=(self.build, self.check_hash), seed=seed)

    def _hooks(self) -> list[Any]:
        """A hook that all configs share is named alone, so that adding a config keeps the build."""
        hooks = {_hook_of(each) for each in self.autotuner.configs}
        if len(hooks) == 1:
            return list(filter(None, hooks))
        return sorted((values, hook) for values, hook in self._listed_hooks().items() if hook)

    def _listed_hooks(self) -> dict[str, str | None]:
        """Of configs with equal values, the first one's."""
        listed = reversed(self.autotuner.configs)
        return {canonical(space.values_of(each, self.computed)): _hook_of(each) for each in listed}

    def _size(self, axis: str, value: Any) -> int:
        value = getattr(value, "value", value)  # A constexpr.
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise BadInput(
                f"axis {axis!r} of kernel {self.name!r} is ranged, so it must be a number, not {value!r:.60}"
            )
        return int(min(max(1, math.ceil(float(value))), self.spec.axis(axis).maximum))


def _hook_of(config: Any) -> str | None:
    return None if config.pre_hook is None else digest_of(config.pre_hook)


def _digest(facts: object) -> str:
    return hashlib.sha256(canonical(facts).encode()).hexdigest()[:16]


def _ranged(name: str) -> Axis:
    return Axis(name, ranged=True, bucketed=True)


def _fixed(value: Any) -> object:
    scalar = space.as_scalar(value)
    return "none" if scalar is None else scalar
