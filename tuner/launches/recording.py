"""A launch, cut loose from the program that made it: grids and heuristics are worked out for every config."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tiletune.client.decorated.launch import Launch, Survivor
from tiletune.core.values import Config, canonical
from tiletune.tuner.nests import map_tensors
from tiletune.tuner.processes import explain


@dataclass(frozen=True)
class Variant:
    config: Config
    options: Mapping[str, Any]
    """The config's values, those of the heuristics, and the call's own options."""
    grid: tuple[int, ...] = ()
    pre_hook: Callable[[dict[str, Any]], object] | None = None
    error: str | None = None


@dataclass(frozen=True)
class Reinterpreted:
    """`triton.reinterpret`'s wrapper, in a form whose tensor gets copied."""

    base: torch.Tensor
    dtype: Any


@dataclass(frozen=True)
class Recording:
    function: Any
    arguments: Mapping[str, Any]
    variants: Mapping[str, Variant]
    """By the canonical text of their configs, in the order in which they may become the default."""
    zeroed: Sequence[str]
    restored: Sequence[str]
    reference: Callable[[dict[str, Any]], Any] | None
    compare: Mapping[str, Callable[[torch.Tensor], Any] | None]
    atol: float | None
    rtol: float | None

    def launch(self, config: Config, *values: Any) -> None:
        """`values` take the place of the arguments."""
        import triton

        variant = self.variants[canonical(config)]
        if variant.error:
            raise RuntimeError(f"its grid or heuristics failed with {variant.error}")
        arguments = dict(zip(self.arguments, values, strict=True))
        for name, value in arguments.items():
            if isinstance(value, Reinterpreted):
                arguments[name] = triton.reinterpret(value.base, value.dtype)
            elif hasattr(value, "block_shape"):  # A hook sets it, which the next config must not inherit.
                arguments[name] = copy.copy(value)
                arguments[name].block_shape = list(value.block_shape)
        arguments |= {**variant.options, "grid": variant.grid, "warmup": False}
        if variant.pre_hook is not None:
            variant.pre_hook(dict(arguments))
        self.function.run(**arguments)


def record(launch: Launch) -> Recording:
    """It shares the program's tensors."""
    kernel, variants = launch.kernel, dict[str, Variant]()
    for survivor in launch.searched:
        variants.setdefault(canonical(survivor.values), _variant(launch, survivor))
    arguments = {name: _plain(value) for name, value in launch.arguments.items()}
    autotuner, extras = kernel.autotuner, kernel.extras
    return Recording(
        kernel.function,
        arguments,
        variants,
        zeroed=autotuner.reset_to_zero,
        restored=autotuner.restore_value,
        reference=extras.reference,
        compare=extras.compare,
        atol=extras.atol,
        rtol=extras.rtol,
    )


def _variant(launch: Launch, survivor: Survivor) -> Variant:
    options = {name: value for name, value in launch.kwargs.items() if name not in launch.arguments}
    options |= survivor.config.all_kwargs()
    try:
        options |= launch.kernel.compute(launch.arguments | options)
        grid = options.pop("grid")
        if callable(grid):
            grid = grid(
                launch.arguments | {name: options[name] for name in launch.kernel.parameters if name in options}
            )
        return Variant(survivor.values, options, tuple(map(int, grid)), survivor.config.pre_hook)
    except Exception as error:  # It costs this config's trial alone.
        return Variant(survivor.values, {}, error=explain(error))


def _plain(value: Any) -> Any:
    if type(value).__name__ == "TensorWrapper":
        value = Reinterpreted(value.base, value.dtype)
    return map_tensors(torch.Tensor.detach, value)
