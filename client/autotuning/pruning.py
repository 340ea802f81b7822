"""Runs a kernel's pruning functions, or the `prune_configs` of its library's subclass."""

import os
import threading
from collections.abc import Sequence
from typing import Any

from tiletune.compat.autotuner import prune

# By process, as a lock that another thread held during a fork stays locked in the child.
_locks: dict[int, Any] = {}


class Pruning:
    def __init__(self, autotuner: Any, early_config_prune: Any, perf_model: Any, is_overridden: bool) -> None:
        self._autotuner, self._is_overridden = autotuner, is_overridden
        self.early_config_prune, self.perf_model = early_config_prune, perf_model

    @property
    def is_needed(self) -> bool:
        return bool(self.early_config_prune or self.perf_model or self._is_overridden)

    @property
    def has_model(self) -> bool:
        """Whether `modelled` may leave fewer configs than `early`. A subclass applies the model itself."""
        return bool(self.perf_model) and not self._is_overridden

    def early(self, configs: list[Any], positional: dict[str, Any], kwargs: dict[str, Any]) -> list[Any]:
        """Those of the kernel's `configs` that a launch may take. The list may be the program's own."""
        if self._is_overridden:
            autotuner = self._autotuner
            # The method reads the arguments from the autotuner, which threads share.
            with _locks.setdefault(os.getpid(), threading.RLock()):
                autotuner.nargs = dict(positional)
                try:
                    return list(autotuner.prune_configs(kwargs))
                finally:
                    autotuner.nargs = None
        if (early := self.early_config_prune) is None:
            return configs
        kept = early([*configs], positional.copy(), **kwargs)
        return kept if type(kept) is list else list(kept or ())

    def modelled(self, configs: Sequence[Any], positional: dict[str, Any], kwargs: dict[str, Any]) -> list[Any]:
        return self._prune(configs, positional, kwargs, None)

    def as_triton(self, positional: dict[str, Any], kwargs: dict[str, Any]) -> list[Any]:
        return self._prune(self._autotuner.configs, positional, kwargs, self.early_config_prune)

    def _prune(self, configs: Sequence[Any], positional: Any, kwargs: dict[str, Any], early: Any) -> list[Any]:
        rules = {"perf_model": self.perf_model, "configs_top_k": self._autotuner.configs_top_k}
        return prune(configs, positional, kwargs, rules | {"early_config_prune": early})
