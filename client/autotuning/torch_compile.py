"""Serves a config while torch traces a launch, so that the compiled graph holds that one alone."""

import hashlib
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from tiletune.client import runtime
from tiletune.client.autotuning.graph_configs import known_value, pick
from tiletune.client.autotuning.kernel import AutotunedKernel
from tiletune.client.device import probe
from tiletune.client.registry import tunables
from tiletune.core.records import Fault, Winner
from tiletune.core.values import canonical

_TAG = "|tiletune:"
# A guard on the remainder holds a size as one on the size would, but torch does not take it for a static one.
_MODULUS = 2**61 - 1

_kernels: weakref.WeakValueDictionary[int, AutotunedKernel] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_handover = threading.local()
_in_graphs = ModuleType("configs")
"""Dynamo takes only a config that its guards can find again."""


def is_tracing() -> bool:
    return torch._guards.CompileContext.try_get() is not None


def selector(kernel: AutotunedKernel, prune: Callable[..., Any] | None) -> Callable[..., list[Any]]:
    """A pruning function. Dynamo traces it, so it reaches the kernel only through a number."""
    number = next(_numbers)
    heuristics, axes, _kernels[number] = tuple(kernel.heuristics), dict(kernel.extras.axes), kernel

    def served_config(configs: Sequence[Any], named_args: dict[str, Any], **kwargs: Any) -> list[Any]:
        # Traced, so that the sizes which the user's function tests are guarded.
        survivors = list(configs if prune is None else prune(configs, named_args, **kwargs))
        arguments = {**named_args, **kwargs}
        if torch.compiler.is_dynamo_compiling():
            position, config, sizes = _pick_in_dynamo(number, survivors, arguments)
        else:
            position, config, sizes = pick(_kernels[number], survivors, arguments)
            _tag_compile_caches()
        # These tests pass for the traced call, and become guards.
        for name, size in sizes:
            found = axes[name](arguments) if name in axes else arguments[name]
            if found % _MODULUS != size % _MODULUS if isinstance(size, int) else found != size:
                raise AssertionError(name)
        for name, compute in heuristics:
            value, held = compute({**arguments, **survivors[position].all_kwargs()}), config.kwargs[name]
            if not value if held is True else value if held is False else value != held:  # SymBool has no `!=`.
                raise AssertionError(name)
            arguments[name] = held
        return [config]

    return served_config


def _pick_in_dynamo(number: int, survivors: list[Any], arguments: dict[str, Any]) -> tuple[int, Any, Any]:
    torch._dynamo.comptime.comptime(_pick_from_trace)
    position, name, sizes = _last_pick()
    return position, getattr(_in_graphs, name), sizes


def _pick_from_trace(context: Any) -> None:
    """Runs outside the trace, on the locals of `_pick_in_dynamo`."""
    number, survivors, arguments = (
        context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
        for name in ("number", "survivors", "arguments")
    )
    configs = [each.realize().guard_as_python_constant() for each in survivors.items]
    values = {key.vt.as_python_constant(): _traced_value(value) for key, value in arguments.items.items()}
    position, config, sizes = pick(_kernels[known_value(_traced_value(number))], configs, values)
    setattr(_in_graphs, name := f"config_{next(_numbers)}", config)
    _handover.pick = position, name, sizes


def _last_pick() -> tuple[int, str, Any]:
    return _handover.pick  # type: ignore[no-any-return]


# What `torch.compiler.assume_constant_result` does, without its import of Dynamo, which takes seconds.
_last_pick._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _traced_value(variable: Any) -> Any:
    variable = variable.realize()
    if variable.is_python_constant():
        return variable.as_python_constant()
    if hasattr(variable, "block_shape"):
        base = _traced_value(variable.get_tensor())
        shape, strides = known_value(base.shape), known_value(base.stride())
        return SimpleNamespace(base=base, shape=shape, strides=strides, block_shape=None)
    if isinstance(items := getattr(variable, "items", None), list):
        return tuple(map(_traced_value, items))
    if not (variable.is_tensor() or variable.is_symnode_like()):  # torch goes on to refuse it, or to break the graph.
        return getattr(variable, "value", getattr(variable, "kernel", ...))
    return variable.as_proxy().node.meta["example_value"]


def _tag_compile_caches() -> None:
    """torch keys its cache of a `triton_op` on the kernel's source, so it would keep serving a replaced winner."""
    shelf = runtime.settled.library.shelf(probe())
    winners = [
        w for each in list(tunables.values()) if isinstance(each, AutotunedKernel) for w in shelf.winners(each.spec)
    ]
    records: list[Winner | Fault] = [*winners, *(fault for sheet in shelf.sheets for fault in sheet.head.faults)]
    facts = sorted(canonical([type(r).__name__, r.problem.kernel, r.problem.shape, r.config]) for r in records)
    own = torch.compiler.config.cache_key_tag.partition(_TAG)[0]
    torch.compiler.config.cache_key_tag = own + _TAG + hashlib.sha256(canonical(facts).encode()).hexdigest()[:16]
