"""A launch, cut loose from the program that made it: grids and heuristics are worked out for every config."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tiletune.client.autotuning.launch import AllowedConfig, Launch
from tiletune.compat import compiler_settings
from tiletune.core.values import Config, canonical
from tiletune.tuner.checking.copies import copy_inputs, restore
from tiletune.tuner.checking.reductions import Reduction
from tiletune.tuner.checking.tensors import map_tensors, tensors
from tiletune.tuner.processes.child import explain
from tiletune.tuner.recording.allocations import is_uninitialised


@dataclass(frozen=True)
class Variant:
    config: Config
    parameters: Mapping[str, Any]
    """The config's values as Triton takes them."""
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Those, the values of the heuristics, and the call's own options."""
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
    searched: int
    """How many of them `perf_model` leaves. The others are only checked, if they win on another launch."""
    settings: Mapping[str, str]
    resets: bool
    """Whether `reset` applies to this launch."""
    zeroed: Sequence[str]
    restored: Sequence[str]
    pre_hook: Callable[..., object] | None
    """The autotuner's own."""
    uninitialised: Sequence[str]
    reference: Callable[[dict[str, Any]], Any] | None
    compare: Mapping[str, Callable[..., Any] | None]
    atol: float | None
    rtol: float | None
    reductions: Mapping[str, Sequence[Reduction]] = dataclasses.field(default_factory=dict)
    """By argument, where the program did nothing else with it."""
    odd_variants: Mapping[str, Variant] = dataclasses.field(default_factory=dict)
    odd_sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """Its ranged keys that are even, less one. A winner may be lent to such sizes, which the program did not launch."""

    def with_odd_sizes(self) -> "Recording":
        """The tensors keep their sizes, so the reference no longer holds."""
        arguments, variants = {**self.arguments, **self.odd_sizes}, self.odd_variants
        return dataclasses.replace(self, arguments=arguments, variants=variants, reference=None)

    def reset(self, values: Sequence[Any]) -> None:
        """What Triton does before a key's first launch."""
        arguments = dict(zip(self.arguments, values, strict=True))
        if self.pre_hook is not None:
            self.pre_hook({**arguments, **next(iter(self.variants.values())).options}, reset_only=True)
        else:
            for tensor in tensors([arguments.get(name) for name in self.zeroed]):
                tensor.zero_()

    def launch(self, config: Config, *values: Any) -> None:
        """`values` take the place of the arguments."""
        import triton

        variant = self.variants[canonical(config)]
        if variant.error:
            raise RuntimeError(f"its hook, grid or heuristics failed with {variant.error}")
        arguments = {name: _with_own_descriptors(value) for name, value in zip(self.arguments, values, strict=True)}
        for name, value in arguments.items():
            if isinstance(value, Reinterpreted):
                arguments[name] = triton.reinterpret(value.base, value.dtype)
        arguments |= {**variant.options, "grid": variant.grid, "warmup": False}
        with compiler_settings.applied(self.settings):
            if variant.pre_hook is not None:
                variant.pre_hook(dict(arguments))
            self.function.run(**arguments)


def record(launch: Launch) -> Recording:
    """It shares the program's tensors."""
    kernel, hooked = launch.kernel, _HookedArguments(launch)
    autotuner, extras = kernel.autotuner, kernel.extras
    variants = {text: _variant(launch, survivor, hooked) for text, survivor in launch.ordered.items()}
    return Recording(
        kernel.function,
        {name: _plain(value) for name, value in launch.arguments.items()},
        variants,
        searched=len({canonical(each.values) for each in launch.searched}),
        settings=compiler_settings.current(),
        resets=launch.resets,
        zeroed=autotuner.reset_to_zero,
        restored=autotuner.restore_value,
        pre_hook=autotuner.own_pre_hook,
        uninitialised=[name for name, value in launch.arguments.items() if any(map(is_uninitialised, tensors(value)))],
        reference=extras.reference,
        compare=extras.compare,
        atol=extras.atol,
        rtol=extras.rtol,
    )


def add_odd_sizes(recording: Recording, launch: Launch) -> Recording:
    sizes = {key: launch.arguments.get(key) for key in launch.kernel.extras.ranged}
    if not (odd := {key: size - 1 for key, size in sizes.items() if type(size) is int and size > 2 and size % 2 == 0}):
        return recording
    args = [odd.get(name, value) for name, value in zip(launch.kernel.parameters, launch.args, strict=False)]
    try:
        twin = Launch(launch.kernel, args, {name: odd.get(name, value) for name, value in launch.kwargs.items()})
    except Exception:  # Its pruning function refuses them, so no winner is lent there.
        return recording
    hooked = _HookedArguments(twin)
    variants = {text: _variant(twin, survivor, hooked) for text, survivor in twin.ordered.items()}
    return dataclasses.replace(recording, odd_variants=variants, odd_sizes=odd)


class _HookedArguments:
    """A launch's arguments as a config's hook leaves them, without any lasting change to the program's own."""

    def __init__(self, launch: Launch) -> None:
        self._arguments, self._copies = launch.arguments, list[Any]()

    @contextlib.contextmanager
    def after(self, hook: Callable[[dict[str, Any]], object] | None, options: Mapping[str, Any]) -> Iterator[Any]:
        if hook is None:
            yield self._arguments
            return
        originals = [_plain(value) for value in self._arguments.values()]
        self._copies = self._copies or copy_inputs(originals)
        restore(self._copies, originals, range(len(originals)))
        arguments = dict(zip(self._arguments, map(_with_own_descriptors, self._copies), strict=True))
        hook({**arguments, **options})
        # A grid function often reads the program's own descriptor, which it closes over.
        pairs = list(
            zip(_descriptors(list(self._arguments.values())), _descriptors([*arguments.values()]), strict=True)
        )
        saved = [dict(vars(own)) for own, _ in pairs]
        try:
            for own, changed in pairs:
                vars(own).update(vars(changed), base=own.base)
            yield arguments
        finally:
            for (own, _), fields in zip(pairs, saved, strict=True):
                vars(own).update(fields)


def _variant(launch: Launch, survivor: AllowedConfig, hooked: _HookedArguments) -> Variant:
    """In the order of a real launch: the hook, the heuristics, the grid."""
    kernel, parameters, hook = launch.kernel, survivor.config.all_kwargs(), survivor.config.pre_hook
    options = {name: value for name, value in launch.kwargs.items() if name not in launch.arguments} | parameters
    is_hook_seen = kernel.heuristics or callable(options["grid"])
    try:
        with hooked.after(hook if is_hook_seen else None, options) as arguments:
            options |= kernel.compute(arguments | options)
            if callable(grid := options.pop("grid")):
                grid = grid(arguments | {name: options[name] for name in kernel.parameters if name in options})
        return Variant(survivor.values, parameters, options, tuple(map(int, grid)), hook)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # It costs this config's trial alone.
        return Variant(survivor.values, parameters, error=explain(error))


def _descriptors(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return [descriptor for item in value for descriptor in _descriptors(item)]
    return [value] if hasattr(value, "block_shape") else []


def _with_own_descriptors(value: Any) -> Any:
    """A hook sets a descriptor's block shape, which the next config must not inherit."""
    if not _descriptors(value):
        return value
    if isinstance(value, tuple | list):
        return getattr(type(value), "_make", type(value))(map(_with_own_descriptors, value))
    twin = copy.copy(value)
    twin.block_shape = list(value.block_shape)
    return twin


def _plain(value: Any) -> Any:
    if type(value).__name__ == "TensorWrapper":
        value = Reinterpreted(value.base, value.dtype)
    return map_tensors(torch.Tensor.detach, value)
