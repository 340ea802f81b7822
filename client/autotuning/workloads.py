"""Calls the function that launches a decorated kernel for a shape."""

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tiletune.client.autotuning.dtypes import DTYPE
from tiletune.core.errors import BadInput

if TYPE_CHECKING:
    from tiletune.client.autotuning.kernel import AutotunedKernel


def check_workload(kernel: "AutotunedKernel", workload: Callable[..., Any]) -> None:
    offered = [*(axis.name for axis in kernel.spec.axes), "device"]
    for name in _needs(workload):
        if name not in offered:
            raise BadInput(
                f"the workload of {kernel.name} needs {name!r}; give it a default, as it is given only {offered}"
            )


def check_given(kernel: "AutotunedKernel", axes: Mapping[str, Any]) -> Callable[..., Any]:
    """Returns the workload, if there is one and `axes` are enough for it."""
    if kernel.workload is None:
        raise BadInput(
            f"{kernel.name} has no workload; declare one with @{kernel.function.fn.__name__}.workload, "
            "or tune a program's launches with `tiletune tune --run -- python app.py`"
        )
    for name in _needs(kernel.workload):
        if name != "device" and name not in axes:
            expected = kernel.spec.axis(name).expectation()
            raise BadInput(f"missing axis {name!r} for kernel {kernel.name!r}; give it as {expected}")
    return kernel.workload


def run_workload(kernel: "AutotunedKernel", axes: Mapping[str, Any], device: Any) -> None:
    import torch

    workload = check_given(kernel, axes)
    values = {name: None if value == "none" else value for name, value in axes.items()} | {"device": device}
    parameters = inspect.signature(workload).parameters
    if isinstance(dtype := getattr(torch, str(axes.get(DTYPE.name)), None), torch.dtype):
        values[DTYPE.name] = dtype
    elif DTYPE.name in parameters and values.get(DTYPE.name) is not None:
        raise BadInput(f"axis 'dtype' must be one of torch's, such as bfloat16, not {axes[DTYPE.name]!r}")
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    with torch.enable_grad():
        workload(**{name: value for name, value in values.items() if takes_all or name in parameters})


def _needs(workload: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(workload).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
