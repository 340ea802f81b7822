"""Serves a config while torch traces a launch, so that the compiled graph holds that one alone.

A dynamic size is looked up at the value that it has in the traced call. A guard on its bucket would soon exhaust
torch's recompile limit, so the graph keeps its config for as long as the pruning function leaves the same ones.
"""

import copy
import hashlib
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from tiletune.client import runtime
from tiletune.client.decorated.declaration import Decorated
from tiletune.client.decorated.launch import Launch
from tiletune.client.decorated.serving import Candidates
from tiletune.client.probe import probe
from tiletune.client.refusals import is_refusal
from tiletune.client.registry import tunables
from tiletune.core.values import canonical

Pick = tuple[int, Any, tuple[tuple[str, int, bool], ...]]
"""A position among the surviving configs, that config with the heuristics' values, and the keys that must stay
multiples of its tile sizes (True), or within them (False)."""

_TAG = "|tiletune:"

_kernels: weakref.WeakValueDictionary[int, Decorated] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_handover = threading.local()
_in_graphs = ModuleType("configs")
"""Dynamo takes only a config that its guards can find again."""


def is_tracing() -> bool:
    return torch._guards.CompileContext.try_get() is not None


def selector(kernel: Decorated, prune: Callable[..., Any] | None) -> Callable[..., list[Any]]:
    """A pruning function. Dynamo traces it, so it reaches the kernel only through a number."""
    number = next(_numbers)
    heuristics, _kernels[number] = tuple(kernel.heuristics), kernel

    def served_config(configs: Sequence[Any], named_args: dict[str, Any], **kwargs: Any) -> list[Any]:
        # Traced, so that the sizes which the user's function tests are guarded.
        survivors = list(configs if prune is None else prune(configs, named_args, **kwargs))
        arguments = {**named_args, **kwargs}
        if torch.compiler.is_dynamo_compiling():
            position, config, bounds = _pick_in_dynamo(number, survivors, arguments)
        else:
            position, config, bounds = _pick(_kernels[number], survivors, arguments)
            _tag_compile_caches()
        # These tests pass for the traced call, and become guards.
        for name, tile, divides in bounds:
            if arguments[name] % tile != 0 if divides else arguments[name] > tile:
                raise AssertionError(name)
        for name, compute in heuristics:
            value, held = compute({**arguments, **survivors[position].all_kwargs()}), config.kwargs[name]
            if not value if held is True else value if held is False else value != held:  # SymBool has no `!=`.
                raise AssertionError(name)
            arguments[name] = held
        return [config]

    return served_config


def _pick_in_dynamo(number: int, survivors: list[Any], arguments: dict[str, Any]) -> Pick:
    torch._dynamo.comptime.comptime(_pick_from_trace)
    position, name, bounds = _last_pick()
    return position, getattr(_in_graphs, name), bounds


def _pick_from_trace(context: Any) -> None:
    """Runs outside the trace, on the locals of `_pick_in_dynamo`."""
    number, survivors, arguments = (
        context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
        for name in ("number", "survivors", "arguments")
    )
    configs = [each.realize().guard_as_python_constant() for each in survivors.items]
    values = {key.vt.as_python_constant(): _traced_value(value) for key, value in arguments.items.items()}
    position, config, bounds = _pick(_kernels[_known(_traced_value(number))], configs, values)
    setattr(_in_graphs, name := f"config_{next(_numbers)}", config)
    _handover.pick = position, name, bounds


def _last_pick() -> Pick:
    return _handover.pick  # type: ignore[no-any-return]


# What `torch.compiler.assume_constant_result` does, without its import of Dynamo, which takes seconds.
_last_pick._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _traced_value(variable: Any) -> Any:
    variable = variable.realize()
    if variable.is_python_constant():
        return variable.as_python_constant()
    if hasattr(variable, "block_shape"):
        base = _traced_value(variable.get_tensor())
        return SimpleNamespace(base=base, shape=_known(base.shape), strides=_known(base.stride()), block_shape=None)
    if isinstance(items := getattr(variable, "items", None), list):
        return tuple(map(_traced_value, items))
    if not (variable.is_tensor() or variable.is_symnode_like()):  # torch goes on to refuse it, or to break the graph.
        return getattr(variable, "value", getattr(variable, "kernel", ...))
    return variable.as_proxy().node.meta["example_value"]


def _pick(kernel: Decorated, survivors: Sequence[Any], arguments: dict[str, Any]) -> Pick:
    if not survivors:
        raise ValueError(f"the pruning function of {kernel.name} left no config")
    with torch.utils._python_dispatch._disable_current_modes():
        known = {name: _known(value) for name, value in arguments.items()}
        traced = known | {name: _faked(each) for name, each in arguments.items() if isinstance(each, torch.Tensor)}
        launch = Launch(kernel, (), known, survivors)
        chosen = launch.searched[0]  # If Triton refuses all, Inductor reports this one's error.
        for each in (candidates := Candidates(launch)):
            if not (reason := len(survivors) > 1 and _refusal(kernel, known, _completed(kernel, traced, each.config))):
                chosen = each
                break
            candidates.refuse(each, reason)
        config = _completed(kernel, traced, chosen.config)
    # A winner was checked on one value of a fixed key. Its kernel may rely on the tiles dividing or covering it.
    fixed = [key for key in kernel.keys if key not in kernel.extras.ranged and type(known.get(key)) is int]
    tiles = {value for value in chosen.config.kwargs.values() if type(value) is int and value > 1}
    bounds = [(key, tile, True) for key in fixed for tile in sorted(tiles) if known[key] % tile == 0]
    bounds += [(key, tile, False) for key in fixed for tile in sorted(tiles) if known[key] <= tile]
    position = next(index for index, each in enumerate(survivors) if each is chosen.config)
    return position, config, tuple(bounds if candidates.is_winner else ())


def _completed(kernel: Decorated, arguments: dict[str, Any], config: Any) -> Any:
    completed = copy.copy(config)
    completed.kwargs = config.kwargs | kernel.compute(arguments | config.all_kwargs())
    return completed


def _known(value: Any) -> Any:
    """The value in the traced call, read without a guard. A tensor has no data."""
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return 1 if value.node.hint is None else value.node.hint  # None for a size that depends on data.
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(_known(value.shape), _known(value.stride()), dtype=value.dtype, device="meta")
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(map(_known, value))
    return value


def _faked(tensor: torch.Tensor) -> torch.Tensor:
    """With known sizes too, but heuristics may ask it for its device, or whether it needs a gradient."""
    layout = _known(tensor.shape), _known(tensor.stride())
    with torch._subclasses.FakeTensorMode():
        return torch.empty_strided(
            *layout, dtype=tensor.dtype, device=tensor.device, requires_grad=tensor.requires_grad
        )


def _refusal(kernel: Decorated, arguments: dict[str, Any], config: Any) -> str | None:
    """Inductor has no other config to fall back on, so this one is compiled on trial."""
    try:
        binary = kernel.function.run(**(arguments | config.all_kwargs() | {"grid": (1,), "warmup": True}))
        needed, limit = binary.metadata.shared, probe().shared_memory
    except Exception as error:
        return str(error) if is_refusal(error) else None
    return f"it needs {needed} bytes of shared memory, and the device has {limit}" if limit and needed > limit else None


def _tag_compile_caches() -> None:
    """torch keys its cache of a `triton_op` on the kernel's source, so it would keep serving a replaced winner."""
    shelf = runtime.settled.library.shelf(probe())
    winners = [w for each in list(tunables.values()) if isinstance(each, Decorated) for w in shelf.winners(each.spec)]
    facts = sorted(canonical([w.problem.kernel, w.problem.shape, w.config]) for w in winners)
    own = torch.compiler.config.cache_key_tag.partition(_TAG)[0]
    torch.compiler.config.cache_key_tag = own + _TAG + hashlib.sha256(canonical(facts).encode()).hexdigest()[:16]
