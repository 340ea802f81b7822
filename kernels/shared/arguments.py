"""What the kernel families share: dtypes and argument checks."""

import contextlib
import operator

import torch

from tiletune.client import Axis
from tiletune.compat.environment import interpreting

DTYPE_NAMES = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float32: "float32"}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
DTYPE_AXIS = Axis("dtype", "dtype", choices=tuple(DTYPES))

# One unit in the last place: a result may round to either neighbour of the exact value.
ROUNDING = {
    "float16": 2.0**-10,
    "bfloat16": 2.0**-7,
    "float32": 2.0**-23,
    "float8_e4m3fn": 2.0**-3,
    "float8_e5m2": 2.0**-2,
}

_NO_SWITCH = contextlib.nullcontext()


def check_input(name: str, tensor: torch.Tensor) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in DTYPE_NAMES:
        raise ValueError(f"{name} has dtype {tensor.dtype}; use one of {', '.join(DTYPES)}")


def whole_number(name: str, value: int) -> int:
    """A symbolic size stays symbolic, so that `torch.compile` needs no graph per value."""
    if isinstance(value, int | torch.SymInt):
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None


def check_launchable(name: str, tensor: torch.Tensor) -> None:
    if not tensor.is_cuda and not (tensor.is_cpu and interpreting()):
        raise ValueError(
            f"{name} is on device {tensor.device}; move it to a GPU, or set TRITON_INTERPRET=1 to run on the CPU"
        )


def check_same_device(name: str, tensor: torch.Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} is on device {tensor.device}, but must be on {device}")


def on_device_of(tensor: torch.Tensor) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device, whatever its arguments' is."""
    if tensor.is_cuda and tensor.get_device() != torch.cuda.current_device():
        return torch.cuda.device(tensor.device)
    return _NO_SWITCH
