"""The object that `autotune` returns. It is one of Triton's autotuners, as torch and libraries expect."""

import inspect
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any, NamedTuple, TypeVar

from tiletune.client import hooks, resolver
from tiletune.client.autotuning import space
from tiletune.client.autotuning.calls import call_with
from tiletune.client.autotuning.first_launches import FirstLaunches
from tiletune.client.autotuning.kernel import AutotunedKernel, AutotuneOptions
from tiletune.client.autotuning.keys import Keys
from tiletune.client.autotuning.launch import Launch
from tiletune.client.autotuning.torch_compile import selector
from tiletune.client.autotuning.untuned import warn_of_saved_default
from tiletune.client.autotuning.workloads import check_workload
from tiletune.client.candidates import Candidate
from tiletune.client.device import probe
from tiletune.client.registry import register_decorated
from tiletune.compat import dynamo_patch
from tiletune.compat.autotuner import Autotuner, AutotunerError, warm_up
from tiletune.compat.dynamo import is_tracing, untraced
from tiletune.compat.errors import is_refusal
from tiletune.core.errors import BadInput

Workload = TypeVar("Workload", bound=Callable[..., Any])


class _LastLaunch(NamedTuple):
    config: Any
    is_untuned: bool


class ServingAutotuner(Autotuner):  # type: ignore[misc]
    def __init__(
        self, function: Any, configs: Any, key: Any, own_options: AutotuneOptions, pre_hook: Any, **options: Any
    ) -> None:
        if not hasattr(function, "arg_names") or inspect.isfunction(function):
            raise BadInput("autotune must stand above triton.jit")
        if isinstance(key, str):
            raise BadInput(f"`key` must be a list of names, such as [{key!r}]")
        listed = space.triton_configs(configs)
        default = None if own_options.default is None else space.named_config(own_options.default, listed)
        if default is not None and not any(each is default for each in listed):
            listed = [default, *listed]
        self.pruning: dict[str, Any] = {}
        """The user's functions. torch.compile never calls `run`, so it is shown a selector in their place."""
        self._selector: Callable[..., Any] | None = None
        self._bound_launch = self._launch
        super().__init__(function, function.arg_names, listed, key, **options)
        # Not passed to Triton's, as torch.compile would refuse the kernel for a hook that no graph calls.
        self.own_pre_hook = pre_hook
        if pre_hook is not None:
            self.pre_hook: Callable[..., Any] = pre_hook
        self.declaration = AutotunedKernel(self, function, own_options, default)
        register_decorated(self.declaration)

    def __copy__(self) -> "ServingAutotuner":
        twin: ServingAutotuner = object.__new__(type(self))
        twin.__dict__.update(vars(self), pruning=dict(self.pruning), _bound_launch=twin._launch)
        twin._declare_again()
        return twin

    @property
    def best_config(self) -> Any:
        """The last launch's config."""
        config, is_untuned = self._last
        if (observer := hooks.observer) is not None:
            return observer.config_read(self.declaration, config)
        if is_untuned:
            warn_of_saved_default(self.declaration)
        return config

    @best_config.setter
    def best_config(self, config: Any) -> None:
        self._last = _LastLaunch(config, is_untuned=False)

    @property
    def cache(self) -> FirstLaunches:
        return self._first_launches

    @cache.setter
    def cache(self, _: Any) -> None:
        self._first_launches = FirstLaunches()
        self._forget()

    @property
    def keys(self) -> Any:
        return self._listed_keys

    @keys.setter
    def keys(self, keys: Any) -> None:
        self._listed_keys = keys
        self._forget()

    @property
    def configs(self) -> list[Any]:
        return self._configs

    @configs.setter
    def configs(self, configs: list[Any]) -> None:
        self._configs, self._selector = configs, None
        self._forget()

    @property
    def early_config_prune(self) -> Any:
        if not self._selects():
            return None
        prune = self.pruning["early_config_prune"] if len(self.configs) > 1 else None
        self._selector = self._selector or selector(self.declaration, prune)
        return self._selector

    @early_config_prune.setter
    def early_config_prune(self, prune: Any) -> None:
        self.pruning["early_config_prune"], self._selector = prune, None
        self._forget()

    @property
    def fn(self) -> Any:
        """The selector applies heuristics itself: torch would give a graph's second launch the values of its first."""
        return self.declaration.function if is_tracing() and self._selects() else self._inner

    @fn.setter
    def fn(self, inner: Any) -> None:
        self._inner = inner
        self._forget()

    @property
    def perf_model(self) -> Any:
        dynamo_patch.mend_if_in_use()  # Dynamo reads this just before it prunes, and may be imported after us.
        return None

    @perf_model.setter
    def perf_model(self, model: Any) -> None:
        self.pruning["perf_model"] = model
        self._forget()

    def workload(self, function: Workload) -> Workload:
        """Declares a function that launches this kernel for a shape. It takes axes by name, and `device`."""
        check_workload(self.declaration, function)
        self.declaration.workload = function
        return function

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        # A method is quicker to make and to call than a partial.
        return MethodType(self._bound_launch, grid)

    def run(self, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        if warmup:
            return self._resolve_untraced(args, kwargs, grid, warmup)
        return self._launch(grid, *args, **kwargs)

    def warmup(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Compiles the served config alone."""
        return [warm_up(self, *args, **kwargs)]

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            key = self._key(*args, **kwargs) if kwargs else self._key(*args)
            config, options, call, position, fields, last = resolver.current_resolver.plans[key]
            if self._configs[position].__dict__ != fields:  # The list or the config was edited in place.
                raise LookupError
        except (LookupError, TypeError, AttributeError):
            pass
        else:
            self._last = last
            if config.pre_hook is not None:
                config.pre_hook({**dict(zip(self.arg_names, args, strict=False)), **kwargs, **options, "grid": grid})
            try:
                if kwargs:
                    return self._inner.run(*args, **options, **kwargs, grid=grid)
                return call(self._inner, grid, args)
            except Exception as error:  # Arguments that are no keys can call for another binary.
                if not is_refusal(error):
                    raise
        return self._resolve_untraced(args, kwargs, grid, False)

    def _selects(self) -> bool:
        """A lone config needs a selector only to be refused, if it is known to be wrong."""
        if not hasattr(self, "declaration"):
            return False
        if len(self.configs) > 1 or self._selector is not None:
            return True
        return is_tracing() and resolver.current_resolver.has_faults(self.declaration, probe())

    def _declare_again(self) -> None:
        old, self._selector = self.declaration, None
        self.declaration = AutotunedKernel(self, self._inner, old.own_options, old.default_config)
        self.declaration.workload = old.workload
        self._forget()

    def _forget(self) -> None:
        self._key: Callable[..., Hashable] = lambda *args, **kwargs: None
        self._keys = Keys()

    def _options_of(self, config: Any, passed: dict[str, Any]) -> dict[str, Any]:
        """Leaves out Triton's default `num_ctas=1` where nothing reads it, as passing it slows a small launch."""
        options, function = config.all_kwargs(), self.declaration.function
        is_named = "num_ctas" in function.arg_names or "num_ctas" in passed
        is_watched = config.pre_hook is not None or self._inner is not function or function.pre_run_hooks
        if options.get("num_ctas") == 1 and not is_named and not is_watched:
            del options["num_ctas"]
        return options  # type: ignore[no-any-return]

    def _resolve_untraced(self, *call: Any) -> Any:
        # After a graph break, Dynamo would compile each function of the lookup.
        return untraced(self._resolve_and_run)(*call)

    def _resolve_and_run(self, args: tuple[Any, ...], passed: dict[str, Any], grid: Any, warmup: bool) -> Any:
        if self.declaration.is_outdated(self._inner):
            self._declare_again()
        kwargs = {**passed, "grid": grid, "warmup": warmup}
        current, launch = resolver.current_resolver, Launch(self.declaration, args, kwargs)
        if not launch.allowed:
            raise AutotunerError(f"the pruning function of {self.declaration.name} left no config")
        launch.resets = must_reset = not warmup and self.cache.resets(launch)
        if (observer := hooks.observer) is not None and not warmup:
            observer.launching(launch)
        named = {**dict(zip(self.arg_names, args, strict=False)), **kwargs}

        def prepare(candidate: Candidate) -> Callable[[], Any]:
            nonlocal must_reset
            config = launch.config_of(candidate).config
            options = self._options_of(config, passed)
            if not warmup:
                self.cache.note(launch)
                if must_reset:
                    must_reset = False
                    self.pre_hook({**self.declaration.defaults, **named, **config.all_kwargs()}, reset_only=True)
                if config.pre_hook is not None:
                    config.pre_hook(named | options)
            return lambda: self._inner.run(*args, **kwargs, **options)

        candidate, binary = current.launch_first(launch.candidates(current), prepare)
        chosen, is_winner = launch.config_of(candidate), candidate.winner is not None
        self._last = last = _LastLaunch(chosen.config, not is_winner and len(launch.allowed) > 1)
        if observer is not None:
            observer.launched(launch, chosen, is_winner)
        elif not warmup:  # After a warm-up, the key's first launch is still to come.
            self._key = key = self._keys.function_for(self.declaration, launch.arguments)
            options = self._options_of(chosen.config, passed) | {"warmup": False}
            plan = chosen.config, options, call_with(options, len(args)), *self._place_of(chosen.config), last
            resolver.remember(current.plans, key(*args, **passed), plan)
        return binary

    def _place_of(self, config: Any) -> tuple[int, dict[str, Any]]:
        """Its position in the list, and its fields. One that a pruning function made goes by the list's last."""
        position = next((at for at, each in enumerate(self._configs) if each is config), len(self._configs) - 1)
        listed = self._configs[position]
        return position, vars(listed) | {"kwargs": dict(listed.kwargs)}
