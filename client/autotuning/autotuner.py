"""The object that `autotune` returns, and that `install` turns others into. It is one of Triton's autotuners."""

import copy
import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

from tiletune.client import resolver
from tiletune.client.autotuning import space
from tiletune.client.autotuning.config_cache import ConfigCache
from tiletune.client.autotuning.dispatcher import Dispatcher
from tiletune.client.autotuning.kernel import AutotunedKernel, AutotuneOptions
from tiletune.client.autotuning.plans import LastLaunch
from tiletune.client.autotuning.pruning import Pruning
from tiletune.client.autotuning.torch_compile import selector
from tiletune.client.autotuning.workloads import check_workload
from tiletune.client.device import probe
from tiletune.client.registry import register_decorated
from tiletune.compat import dynamo_patch
from tiletune.compat.autotuner import Autotuner, launcher_of, new_autotuner, warm_up
from tiletune.compat.dynamo import is_tracing
from tiletune.core.errors import BadInput

Workload = TypeVar("Workload", bound=Callable[..., Any])

_WATCHED = ("fn", "configs", "keys", "cache", "early_config_prune", "perf_model", "best_config")
_ADDED = ("dispatcher", "declaration", "own_pre_hook")
# Triton's own timing is not used, and torch.compile refuses a kernel that has any of these.
_TIMING_OFF = {
    "num_warmups": None,
    "num_reps": None,
    "use_cuda_graph": False,
    "user_defined_pre_hook": False,
    "user_defined_post_hook": False,
}


class ServingAutotuner(Autotuner):  # type: ignore[misc]
    dispatcher: Dispatcher
    own_pre_hook: Callable[..., Any] | None

    @property
    def declaration(self) -> AutotunedKernel:
        return self.dispatcher.declaration

    @property
    def best_config(self) -> Any:
        """The last launch's config."""
        return self.dispatcher.read(self.dispatcher.last)

    @best_config.setter
    def best_config(self, config: Any) -> None:
        self.dispatcher.last = LastLaunch(config, is_untuned=False)

    @property
    def cache(self) -> Any:
        return self.dispatcher.cache

    @cache.setter
    def cache(self, cache: Any) -> None:
        self.dispatcher.use_cache(cache)

    @property
    def keys(self) -> Any:
        return self.__dict__["keys"]

    @keys.setter
    def keys(self, keys: Any) -> None:
        self.__dict__["keys"] = keys
        self.dispatcher.forget()

    @property
    def configs(self) -> list[Any]:
        return self.dispatcher.configs

    @configs.setter
    def configs(self, configs: list[Any]) -> None:
        self.dispatcher.configs, self.dispatcher.selector = configs, None
        self.dispatcher.forget()

    @property
    def early_config_prune(self) -> Any:
        """torch.compile never calls `run`, so it is shown a selector, which only prunes for any other caller."""
        if not _selects(dispatcher := self.dispatcher):
            return None
        prune = dispatcher.pruning.early_config_prune if len(self.configs) > 1 else None
        dispatcher.selector = dispatcher.selector or selector(self.declaration, prune)
        return dispatcher.selector

    @early_config_prune.setter
    def early_config_prune(self, prune: Any) -> None:
        self.dispatcher.pruning.early_config_prune, self.dispatcher.selector = prune, None
        self.dispatcher.forget()

    @property
    def fn(self) -> Any:
        """The selector applies heuristics itself: torch would give a graph's second launch the values of its first."""
        if is_tracing() and _selects(self.dispatcher):
            return self.declaration.wrapper or self.declaration.function
        return self.dispatcher.inner

    @fn.setter
    def fn(self, inner: Any) -> None:
        self.dispatcher.inner = inner
        self.dispatcher.forget()

    @property
    def perf_model(self) -> Any:
        dynamo_patch.mend_if_in_use()  # Dynamo reads this just before it prunes, and may be imported after us.
        return None

    @perf_model.setter
    def perf_model(self, model: Any) -> None:
        self.dispatcher.pruning.perf_model = model
        self.dispatcher.forget()

    def workload(self, function: Workload) -> Workload:
        """Declares a function that launches this kernel for a shape. It takes axes by name, and `device`."""
        check_workload(self.declaration, function)
        self.declaration.workload = function
        return function

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "run":  # A program wraps it, so launches may no longer go round it.
            object.__setattr__(self, "__class__", _UnderSubclass)
        object.__setattr__(self, name, value)

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        # A method is quicker to make and to call than a partial.
        return MethodType(self.dispatcher.launch, grid)

    def run(self, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        if warmup:
            return self.dispatcher.resolve(args, kwargs, grid, warmup)
        return self.dispatcher.launch(grid, *args, **kwargs)

    def warmup(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Compiles the served config alone."""
        return [warm_up(self, *args, **kwargs)]

    def prune_configs(self, kwargs: dict[str, Any]) -> list[Any]:
        return self.dispatcher.pruning.as_triton(self.nargs, kwargs)

    def _bench(self, /, *args: Any, config: Any, **kwargs: Any) -> list[float]:
        """For a `run` of a library's own, which takes the config with the lowest time."""
        return [self.dispatcher.rank(config, args, kwargs)] * 3

    def __reduce_ex__(self, protocol: Any) -> Any:
        dispatcher, declared = self.dispatcher, self.declaration
        fields = {name: value for name, value in vars(self).items() if name != "dispatcher"}
        fields |= {"fn": dispatcher.inner, "configs": self.configs, "cache": self.cache}
        fields |= {name: getattr(dispatcher.pruning, name) for name in ("early_config_prune", "perf_model")}
        if hasattr(dispatcher, "last"):
            fields["best_config"] = dispatcher.last.config
        state = fields, declared.own_options, declared.default_config, declared.workload
        return _blank, (_library_class(self),), state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        fields, own_options, default, workload = state
        _attach(self, dict(fields))
        self.dispatcher.declare(own_options, default)
        self.declaration.workload = workload

    def __deepcopy__(self, memo: dict[int, Any]) -> "ServingAutotuner":
        """Code is shared, as it is by any deep copy. On a GPU a jit function holds a lock, and loaded binaries."""
        twin = memo[id(self)] = _blank(_library_class(self))
        fields, own_options, default, workload = self.__reduce_ex__(0)[2]
        memo.setdefault(id(self.declaration.function), self.declaration.function)
        for value in (value for config in self.configs for value in config.kwargs.values()):
            memo.setdefault(id(value), value)
        if isinstance(self.cache, ConfigCache):
            fields["cache"] = self.cache.choices()
        fields, default = copy.deepcopy((fields, default), memo)
        twin.__setstate__((fields, own_options, default, workload))
        return twin


class _UnderSubclass(ServingAutotuner):
    """Takes the place of Triton's class under a library's, whose `run` every launch must go through."""

    __setattr__ = object.__setattr__  # type: ignore[assignment]

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return launcher_of(self, grid)


def new_kernel(function: Any, configs: Any, key: Any, own_options: AutotuneOptions, **options: Any) -> ServingAutotuner:
    if not hasattr(function, "arg_names") or inspect.isfunction(function):
        raise BadInput("autotune must stand above triton.jit")
    _check_key(key)
    return convert(new_autotuner(function, configs, key, **options), own_options)


def convert(autotuner: Any, own_options: AutotuneOptions) -> ServingAutotuner:
    """Turns one of Triton's, or of a subclass, into ours. If it raises `BadInput`, the object is as it was."""
    kind, fields = autotuner.__class__, dict(vars(autotuner))
    if taken := [name for name in (*_WATCHED, *_ADDED) if hasattr(kind, name) or name in fields.keys() - _WATCHED]:
        raise BadInput(f"its class {kind.__name__} defines `{taken[0]}` itself")
    _check_key(fields["keys"])
    # Triton's disk cache would keep what `_bench` answers.
    changed = {"own_pre_hook": fields["pre_hook"] if fields["user_defined_pre_hook"] else None, "cache_results": False}
    try:
        autotuner.__class__ = _serving_class(kind, kind is not Autotuner or "run" in fields)
        _attach(autotuner, fields | changed | (_TIMING_OFF if kind is Autotuner else {}))
        set_options(autotuner, own_options)
    except Exception:
        autotuner.__class__, autotuner.__dict__ = kind, fields
        raise
    return autotuner  # type: ignore[no-any-return]


def set_options(autotuner: ServingAutotuner, own_options: AutotuneOptions) -> None:
    listed = autotuner.configs
    default = None if own_options.default is None else space.named_config(own_options.default, listed)
    if default is not None and not any(each is default for each in listed):
        autotuner.configs = [default, *listed]
    autotuner.dispatcher.declare(own_options, default)
    register_decorated(autotuner.declaration)


def _attach(autotuner: Any, fields: dict[str, Any]) -> None:
    """`fields` are those of one of Triton's autotuners."""
    is_overridden = type(autotuner).prune_configs is not ServingAutotuner.prune_configs
    pruning = Pruning(autotuner, fields.pop("early_config_prune"), fields.pop("perf_model"), is_overridden)
    configs, is_subclass = space.triton_configs(fields.pop("configs")), isinstance(autotuner, _UnderSubclass)
    dispatcher = Dispatcher(autotuner, fields.pop("fn"), configs, pruning, is_subclass)
    dispatcher.use_cache(fields.pop("cache"))
    if (config := fields.pop("best_config", None)) is not None:
        dispatcher.last = LastLaunch(config, is_untuned=False)
    autotuner.__dict__ = fields | {"dispatcher": dispatcher}


@functools.cache
def _serving_class(kind: type, has_own_run: bool) -> type:
    if kind is Autotuner:
        return _UnderSubclass if has_own_run else ServingAutotuner
    own = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "_bench": vars(ServingAutotuner)["_bench"]}
    return type(kind.__name__, (kind, _UnderSubclass), own)


def _library_class(autotuner: ServingAutotuner) -> type | None:
    return None if (kind := type(autotuner).__bases__[0]) is Autotuner else kind


def _blank(kind: type | None) -> ServingAutotuner:
    if kind is None:
        return object.__new__(ServingAutotuner)
    return object.__new__(_serving_class(Autotuner if kind is ServingAutotuner else kind, True))


def _selects(dispatcher: Dispatcher) -> bool:
    """A lone config needs a selector only to be refused, if it is known to be wrong."""
    if len(dispatcher.configs) > 1 or dispatcher.selector is not None:
        return True
    return is_tracing() and resolver.current_resolver.has_faults(dispatcher.declaration, probe())


def _check_key(key: Any) -> None:
    if isinstance(key, str):
        raise BadInput(f"`key` must be a list of names, such as [{key!r}]")
