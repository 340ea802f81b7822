"""The object that `autotune` returns. It is one of Triton's autotuners, as torch and libraries expect."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import AutotunerError
from triton.runtime.jit import KernelInterface

from tiletune.client import runtime, watching
from tiletune.client.decorated import old_dynamo, space
from tiletune.client.decorated.declaration import Decorated, Extras
from tiletune.client.decorated.keys import Keys
from tiletune.client.decorated.launch import Launch
from tiletune.client.decorated.serving import Candidates
from tiletune.client.decorated.tracing import is_tracing, selector
from tiletune.client.decorated.workloads import check_workload
from tiletune.client.refusals import is_refusal
from tiletune.client.registry import register_decorated
from tiletune.core.errors import BadInput

Workload = TypeVar("Workload", bound=Callable[..., Any])


class Autotuned(Autotuner):  # type: ignore[misc]
    _has_selector = False

    def __init__(self, function: Any, configs: Any, key: Any, extras: Extras, **options: Any) -> None:
        if not hasattr(function, "arg_names") or inspect.isfunction(function):
            raise BadInput("autotune must stand above triton.jit")
        if isinstance(key, str):
            raise BadInput(f"`key` must be a list of names, such as [{key!r}]")
        listed = space.triton_configs(configs)
        default = None if extras.default is None else space.named_config(extras.default, listed)
        if default is not None and not any(each is default for each in listed):
            listed.insert(0, default)
        super().__init__(function, function.arg_names, listed, key, **options)
        self.declaration = Decorated(self, extras, default)
        self._keys = Keys(self.declaration)
        self._key: Callable[..., Hashable] = lambda *args, **kwargs: None
        if len(listed) > 1:
            # torch.compile never calls `run`. It keeps the configs that this function leaves.
            self.early_config_prune, self.perf_model = selector(self.declaration), None
            self._has_selector = True
        register_decorated(self.declaration)

    @property
    def fn(self) -> Any:
        """The selector applies heuristics itself: torch would give a graph's second launch the values of its first."""
        return self.declaration.function if self._has_selector and is_tracing() else self._inner

    @fn.setter
    def fn(self, inner: Any) -> None:
        self._inner = inner

    @property
    def perf_model(self) -> Any:
        old_dynamo.mend_if_in_use()  # Dynamo reads this just before it prunes, and may be imported after us.
        return self._perf_model

    @perf_model.setter
    def perf_model(self, model: Any) -> None:
        self._perf_model = model

    def workload(self, function: Workload) -> Workload:
        """Declares a function that launches this kernel for a shape. It takes axes by name, and `device`."""
        check_workload(self.declaration, function)
        self.declaration.workload = function
        return function

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return functools.partial(self.run, grid=grid, warmup=False)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            config, options = runtime.settled.plans[self._key(*args, **kwargs)]
        except (KeyError, TypeError):
            pass
        else:
            self.best_config = config
            if config.pre_hook is not None:
                config.pre_hook({**dict(zip(self.arg_names, args, strict=False)), **kwargs, **options})
            try:
                return self._inner.run(*args, **kwargs, **options)
            except Exception as error:  # Arguments that are no keys can call for another binary.
                if not is_refusal(error):
                    raise
        return self._settle_and_run(args, kwargs)

    def warmup(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Compiles the served config alone."""
        return [KernelInterface.warmup(self, *args, **kwargs)]

    def _settle_and_run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        choices, launch, refusals = runtime.settled, Launch(self.declaration, args, kwargs), []
        if not launch.survivors:
            raise AutotunerError(f"the pruning function of {self.declaration.name} left no config")
        if (observer := watching.observer) is not None and not kwargs.get("warmup"):
            observer.launching(launch)
        for survivor in (candidates := Candidates(launch)):
            config, options = survivor.config, survivor.config.all_kwargs()
            if config.pre_hook is not None:
                config.pre_hook({**dict(zip(self.arg_names, args, strict=False)), **kwargs, **options})
            try:
                binary = self._inner.run(*args, **kwargs, **options)
            except Exception as error:
                if not is_refusal(error):
                    raise
                candidates.refuse(survivor, error)
                refusals.append(error)
                continue
            self.best_config = config
            if observer is None:
                self._key = key = self._keys.function_for(launch.arguments)
                choices.plan(key(*args, **kwargs), (config, options))
            return binary
        raise refusals[0]
