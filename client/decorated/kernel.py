"""The object that `autotune` returns. It is one of Triton's autotuners, as torch and libraries expect."""

import functools
import inspect
import sys
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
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


class _Cache(dict[Any, Any]):
    """It stays empty. Programs clear Triton's to have configs chosen anew."""

    def __init__(self, forget: Callable[[], None]) -> None:
        self._forget = forget

    def clear(self) -> None:
        super().clear()
        self._forget()


class Autotuned(Autotuner):  # type: ignore[misc]
    def __init__(self, function: Any, configs: Any, key: Any, extras: Extras, **options: Any) -> None:
        if not hasattr(function, "arg_names") or inspect.isfunction(function):
            raise BadInput("autotune must stand above triton.jit")
        if isinstance(key, str):
            raise BadInput(f"`key` must be a list of names, such as [{key!r}]")
        listed = space.triton_configs(configs)
        default = None if extras.default is None else space.named_config(extras.default, listed)
        if default is not None and not any(each is default for each in listed):
            listed.insert(0, default)
        self.pruning: dict[str, Any] = {}
        """The user's functions. torch.compile never calls `run`, so it is shown a selector in their place."""
        self._selector: Callable[..., Any] | None = None
        super().__init__(function, function.arg_names, listed, key, **options)
        self.declaration = Decorated(self, extras, default)
        self.cache = _Cache(self._forget)
        register_decorated(self.declaration)

    @property
    def configs(self) -> list[Any]:
        return self._configs

    @configs.setter
    def configs(self, configs: list[Any]) -> None:
        self._configs = configs
        self._forget()

    @property
    def early_config_prune(self) -> Any:
        if not self._selects():
            return None
        self._selector = self._selector or selector(self.declaration, self.pruning["early_config_prune"])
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

    @property
    def perf_model(self) -> Any:
        old_dynamo.mend_if_in_use()  # Dynamo reads this just before it prunes, and may be imported after us.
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
        return functools.partial(self._launch, grid)

    def run(self, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        if warmup:
            return self._settle_and_run(args, kwargs, grid, warmup)
        return self._launch(grid, *args, **kwargs)

    def warmup(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Compiles the served config alone."""
        return [KernelInterface.warmup(self, *args, **kwargs)]

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            config, options = runtime.settled.plans[self._key(*args, **kwargs)]
        except (KeyError, TypeError):
            pass
        else:
            self.best_config = config
            if config.pre_hook is not None:
                named = dict(zip(self.arg_names, args, strict=False))
                config.pre_hook({"num_ctas": config.num_ctas, **named, **kwargs, **options, "grid": grid})
            try:
                return self._inner.run(*args, **options, **kwargs, grid=grid)
            except Exception as error:  # Arguments that are no keys can call for another binary.
                if not is_refusal(error):
                    raise
        return self._settle_and_run(args, kwargs, grid, False)

    def _selects(self) -> bool:
        return hasattr(self, "declaration") and len(self.configs) > 1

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

    def _settle_and_run(self, *call: Any) -> Any:
        # After a graph break, Dynamo would compile each function of the lookup. Asking it not to imports it.
        return (torch.compiler.disable(self._settle) if "torch._dynamo" in sys.modules else self._settle)(*call)

    def _settle(self, args: tuple[Any, ...], passed: dict[str, Any], grid: Any, warmup: bool) -> Any:
        kwargs = {**passed, "grid": grid, "warmup": warmup}
        choices, launch, refusals = runtime.settled, Launch(self.declaration, args, kwargs), []
        if not launch.survivors:
            raise AutotunerError(f"the pruning function of {self.declaration.name} left no config")
        if (observer := watching.observer) is not None and not warmup:
            observer.launching(launch)
        for survivor in (candidates := Candidates(launch)):
            config, options = survivor.config, self._options_of(survivor.config, passed)
            if config.pre_hook is not None and not warmup:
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
                self._key = key = self._keys.function_for(self.declaration, launch.arguments)
                choices.plan(key(*args, **passed), (config, {**options, "warmup": False}))
            return binary
        raise refusals[0]
