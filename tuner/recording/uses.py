"""Follows what a program does with a launch's tensors, to learn which of them it only reduces.

The layout of such a buffer may depend on the config, as that of partial sums does. A tensor is followed by giving it
a subclass, which it loses at its first use of any other kind.
"""

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from tiletune.client.autotuning.launch import Launch
from tiletune.tuner.checking.reductions import REDUCTIONS, ByConfig, Reduction, Step, map_numbers
from tiletune.tuner.recording.per_config import PerConfig, with_alternatives
from tiletune.tuner.recording.selection import launching_frame

Uses = Mapping[str, tuple[Reduction, ...]]
"""By argument."""

_READING_NO_ELEMENT = {
    *("shape", "dtype", "device", "layout", "ndim", "dim", "size", "numel", "nelement", "stride", "storage_offset"),
    *("element_size", "itemsize", "nbytes", "__len__", "__hash__", "is_contiguous", "is_floating_point", "is_cuda"),
    *("is_cpu", "requires_grad", "is_leaf", "grad_fn", "empty_like", "zeros_like", "new_empty", "new_zeros"),
}
_REARRANGING = {
    *("__getitem__", "view", "reshape", "flatten", "unflatten", "transpose", "permute", "movedim", "squeeze"),
    *("unsqueeze", "narrow", "select", "t", "T", "mT"),
}
_KEEPING_VALUES = {"to", "float", "double", "half", "bfloat16", "cpu", "cuda", "contiguous", "clone", "detach"}
_SCALING = {"mul", "div", "__mul__", "__rmul__", "__truediv__"}
_CLEARING = {"zero_", "fill_"}
_TRAIL = "_tiletune_trail"


class UseWatcher:
    """Make it before the launch, and `start` it after. `on_change` gets the uses so far."""

    def __init__(self, launch: Launch, on_change: Callable[[Uses], None]) -> None:
        self._on_change, self._survivors = on_change, launch.ordered
        frame = launching_frame()
        # The body of a script launches a kernel and then does anything with its result.
        self._launcher = None if frame.f_code.co_name == "<module>" else (id(frame), frame.f_code)
        self._waiting = {name: each for name, each in launch.arguments.items() if _has_no_alias(each)}
        self._followed: dict[str, list[weakref.ref[torch.Tensor]]] = {}
        self._uses: dict[str, tuple[Reduction, ...]] = {}
        self._has_branched = False

    def start(self) -> None:
        waiting, self._waiting = self._waiting, {}
        owners = [id(each if each._base is None else each._base) for each in waiting.values()]
        for (name, tensor), owner in zip(waiting.items(), owners, strict=True):
            if owners.count(owner) == 1:
                for each in (tensor,) if tensor._base is None else (tensor, tensor._base):
                    view = tuple(each.shape), each.stride(), int(each.storage_offset())
                    self._follow(each, _Trail(self, name, view, ()))

    def config_for_program(self, config: Any) -> Any:
        if not any(each() is not None for tensors in self._followed.values() for each in tensors):
            return config
        return with_alternatives(config, self._survivors, lambda: setattr(self, "_has_branched", True))

    def note(self, trail: "_Trail", step: Step, tensor: torch.Tensor, result: Any) -> None:
        """`step` made `result` of `tensor`."""
        if not isinstance(result, torch.Tensor) or self._has_branched:
            return self.release(trail.name)
        has_same_kind = result.is_floating_point() == tensor.is_floating_point()
        if step.method in REDUCTIONS:
            last = step._replace(kwargs={k: v for k, v in step.kwargs.items() if k != "dtype"})
            numbers: list[Any] = []
            map_numbers(numbers.append, [(each.args, each.kwargs) for each in trail.steps])
            is_in_launcher = any((id(frame), frame.f_code) == self._launcher for frame in _stack())
            reduction = Reduction(trail.view, trail.steps, last, is_in_launcher, ByConfig in map(type, numbers))
            if reduction not in (known := self._uses.get(trail.name, ())):
                self._uses[trail.name] = (*known, reduction)
                self._on_change(self._uses)
        elif step.method in _REARRANGING and result.dtype == tensor.dtype:
            # An earlier copy is left out of the steps, so a view may not be possible.
            step = step._replace(method="reshape") if step.method == "view" else step
            self._follow(result, trail._replace(steps=(*trail.steps, step)))
        elif step.method not in _REARRANGING and has_same_kind:
            self._follow(result, trail)
        else:
            self.release(trail.name)

    def release(self, name: str, keeps_uses: bool = False) -> None:
        for reference in self._followed.pop(name, ()):
            if (tensor := reference()) is not None and _TRAIL in vars(tensor):
                del vars(tensor)[_TRAIL]
                tensor.__class__ = torch.Tensor
        if not keeps_uses and name in self._uses:
            del self._uses[name]
            self._on_change(self._uses)

    def _follow(self, tensor: torch.Tensor, trail: "_Trail") -> None:
        if type(tensor) is torch.Tensor:
            vars(tensor)[_TRAIL], tensor.__class__ = trail, _Followed
            self._followed.setdefault(trail.name, []).append(weakref.ref(tensor))


def release_arguments(launch: Launch) -> None:
    """A kernel may read every element."""
    for each in tree_leaves(list(launch.arguments.values())):
        if type(each) is _Followed:
            each.data_ptr()


class _Trail(NamedTuple):
    watcher: UseWatcher
    name: str
    view: tuple[tuple[int, ...], tuple[int, ...], int]
    steps: tuple[Step, ...]


class _Followed(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, method = kwargs or {}, getattr(function, "__name__", "")
        method = getattr(function.__self__, "__name__", "") if method == "__get__" else method
        passed = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        trails = [trail for each in passed if (trail := vars(each).get(_TRAIL))]
        is_alone = len(passed) == len(trails) == 1 and bool(args) and args[0] is passed[0]
        if trails and not (is_alone and _may_be_followed(method)):
            for trail in trails:
                trail.watcher.release(trail.name, keeps_uses=is_alone and method in _CLEARING and not trail.steps)
            return function(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs)
            if trails and method not in _READING_NO_ELEMENT:
                step = Step(method, map_numbers(_by_config, args[1:]), map_numbers(_by_config, kwargs))
                trails[0].watcher.note(trails[0], step, args[0], result)
        return result


def _may_be_followed(method: str) -> bool:
    return any(method in each for each in (_READING_NO_ELEMENT, REDUCTIONS, _REARRANGING, _KEEPING_VALUES, _SCALING))


def _by_config(value: Any) -> Any:
    return ByConfig(value.by_config) if isinstance(value, PerConfig) else value


def _has_no_alias(value: Any) -> bool:
    """Whether the tensor and its base are the only ways to its memory, so that every use of that would be seen."""
    if type(value) is not torch.Tensor or (value._base is not None and type(value._base) is not torch.Tensor):
        return False
    if value._base is not None and value._base.dtype != value.dtype:
        return False
    storage = value.untyped_storage()  # It counts as a user too.
    return bool(torch._C._storage_Use_Count(storage._cdata) == (2 if value._base is None else 3))


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
