"""Repeats the launches of an earlier call for other tensors of the same layout, without running its Python again.

A plan holds each launch's binary and arguments, with every tensor as an offset into an argument or one workspace.
"""

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from triton.tools.tensor_descriptor import TensorDescriptor

from tiletune.compat.direct_launch import Launcher, _is_watched, launcher_for

MOST_PLANS = 1024
# Triton specialises a pointer on the first, and torch aligns an allocation to the second.
_POINTER_ALIGNMENT, _ALLOCATION_ALIGNMENT = 16, 512
# Of the arguments of a binary's `run`.
_STREAM_AT = 3
# These launch nothing, or give a copy, which then lies in no known tensor.
_HARMLESS = frozenset({
    "__get__", "__getitem__", "__len__", "contiguous", "data_ptr", "dim", "element_size", "expand", "is_contiguous",
    "numel", "resolve_neg", "stride", "transpose", "unflatten", "view",
})  # fmt: skip

_recording = threading.Lock()


class _Plan(NamedTuple):
    launch: Callable[..., None]
    """Takes the stream, the workspace's address and those of the tensors."""
    workspace_bytes: int


class LaunchPlans:
    """For a function that only allocates with `new_empty`, takes views, and launches through `launcher_for`."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()
        self._plans: dict[Hashable, _Plan | None] = {}

    def run(self, call: Callable[[], object], options: Hashable, tensors: Sequence[torch.Tensor | None]) -> None:
        """Acts as `call`, which depends only on `options` and on `tensors`. Those are on the current device."""
        given = [each for each in tensors if each is not None]
        launcher = launcher_for(device := given[0].device)
        if not launcher._is_direct or _is_watched():
            call()
            return
        layouts = [
            None if each is None else (each.dtype, each.shape, each.stride(), each.data_ptr() % _POINTER_ALIGNMENT)
            for each in tensors
        ]
        key = device, options, *layouts
        if plan := self._plans.get(key):
            workspace = given[0].new_empty(plan.workspace_bytes, dtype=torch.uint8)
            plan.launch(launcher._stream(), workspace.data_ptr(), *[each.data_ptr() for each in given])
        elif key in self._seen and key not in self._plans:
            self._plans[key] = _record(launcher, call, given)
        else:
            # A first call compiles, and most sizes of a prompt never come again.
            call()
            if len(self._seen) >= MOST_PLANS:
                self._seen, self._plans = set(), {}
            self._seen.add(key)


class _Recorder(TorchFunctionMode):
    """Sees this thread's calls of torch, and stands in for a launcher's binaries and for its options."""

    def __init__(self, launcher: Launcher) -> None:
        self._binaries, self._options, self._thread = launcher._binaries, launcher._options, threading.get_ident()
        self.allocations: list[torch.Tensor] = []
        self.launches: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        self.is_complete = True

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function.__name__ == "new_empty":
            self.allocations.append(result)
        elif function.__name__ not in _HARMLESS:
            self.is_complete = False
        return result

    def keys(self) -> Iterable[str]:
        """Only a launch that takes Triton's own path reads the options, and a plan would miss that launch."""
        if threading.get_ident() == self._thread:
            self.is_complete = False
        return self._options.keys()

    def __getitem__(self, option: str) -> Any:
        return self._options[option]

    def __setitem__(self, key: tuple[Any, ...], binary: Any) -> None:
        self._binaries[key] = binary

    def get(self, key: tuple[Any, ...]) -> Any:
        binary = self._binaries.get(key)
        if binary is None or threading.get_ident() != self._thread:
            return binary

        def run(*arguments: Any) -> None:
            self.launches.append((binary.run, arguments))
            binary.run(*arguments)

        return SimpleNamespace(function=binary.function, packed_metadata=binary.packed_metadata, run=run)


def _record(launcher: Launcher, call: Callable[[], object], given: list[torch.Tensor]) -> _Plan | None:
    """Makes the call, and gives its plan if it can have one."""
    with _recording:
        usual = launcher._binaries, launcher._options
        try:
            with _Recorder(launcher) as recorder:
                launcher._binaries = launcher._options = recorder
                call()
        finally:
            launcher._binaries, launcher._options = usual
    if not recorder.is_complete:
        return None
    regions, size = [(_addresses(each), f"t{at}") for at, each in enumerate(given)], 0
    for allocation in recorder.allocations:
        regions.append((_addresses(allocation), f"workspace + {size}"))
        size += -(-allocation.nbytes // _ALLOCATION_ALIGNMENT) * _ALLOCATION_ALIGNMENT
    try:
        return _Plan(_as_function(recorder.launches, regions, len(given)), size)
    except LookupError:
        return None


def _addresses(tensor: torch.Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize if tensor.numel() else 0)


def _as_function(
    launches: list[tuple[Callable[..., None], tuple[Any, ...]]], regions: list[tuple[range, str]], tensors: int
) -> Callable[..., None]:
    """Written as source, since walking the nested arguments at each call would take as long as the launches."""
    names: dict[str, Any] = {"described": _described}

    def named(value: Any) -> str:
        names[name := f"c{len(names)}"] = value
        return name

    def spelled(value: Any) -> str:
        if isinstance(value, torch.Tensor):
            at = value.data_ptr()
            found = [f"{start} + {at - addresses.start}" for addresses, start in regions if at in addresses]
            if len(found) != 1:
                raise LookupError("a tensor is a copy, or lies in two arguments")
            return found[0]
        if isinstance(value, TensorDescriptor):
            return f"described({named({**vars(value), 'base': None})}, {spelled(value.base)})"
        if isinstance(value, tuple) and not all(isinstance(each, int) for each in value):
            return f"({''.join(spelled(each) + ', ' for each in value)})"
        return named(value)

    lines = [f"def launch(stream, workspace, {', '.join(f't{at}' for at in range(tensors))}):"]
    for run, arguments in launches:
        words = ["stream" if at == _STREAM_AT else spelled(each) for at, each in enumerate(arguments)]
        lines.append(f"    {named(run)}({', '.join(words)})")
    exec("\n".join([*lines, "    return"]), names)
    launch: Callable[..., None] = names.pop("launch")
    return launch


class _Address(int):
    data_ptr = int.__int__


def _described(fields: dict[str, Any], address: int) -> Any:
    """Its constructor would repeat checks that the same layout has passed."""
    descriptor = object.__new__(TensorDescriptor)
    vars(descriptor).update(fields, base=_Address(address))
    return descriptor
