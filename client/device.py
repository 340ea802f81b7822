"""Which device this process launches on."""

import functools
import importlib.util
import os
import sys
from collections.abc import Callable

from tiletune.core.devices import INTERPRETER, Device, normal_arch


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def missing_library() -> str | None:
    """Why no kernel can run on this machine, if none can."""
    if importlib.util.find_spec("triton") is None:
        if sys.platform != "linux":
            return "Triton has wheels for Linux only, so kernels cannot run here; tune on a Linux machine"
        return "Triton is not installed, so kernels cannot run here; run `pip install triton`"
    if importlib.util.find_spec("torch") is None:
        return "torch is not installed, so kernels cannot run here; run `pip install torch`"
    return None


def interpreter_fault() -> str | None:
    """Why the interpreter cannot run every kernel with the installed libraries, if it cannot."""
    from importlib.metadata import version

    triton, numpy = (tuple(map(int, version(name).split(".")[:2])) for name in ("triton", "numpy"))
    if triton < (3, 7) and numpy >= (2, 4):
        return "Triton 3.6's interpreter cannot run loops under numpy 2.4 or later; run `pip install 'numpy<2.4'`"
    return None


def gpu_count() -> int:
    if interpreting():
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def probe(index: int | None = None) -> Device:
    """The GPU with this index, or the current one; the interpreter where no GPU is used."""
    if not gpu_count():
        return INTERPRETER
    import torch

    return _describe_gpu(torch.cuda.current_device() if index is None else index)


def index_reader() -> Callable[[], int] | None:
    """A cheap way to tell which GPU is the current one, where there are several."""
    if gpu_count() < 2:
        return None
    import torch

    return torch.cuda.current_device


@functools.cache
def _describe_gpu(index: int) -> Device:
    import torch

    facts = torch.cuda.get_device_properties(index)
    return Device(
        name=facts.name,
        arch=normal_arch(facts.gcnArchName) if torch.version.hip else f"sm_{facts.major}{facts.minor}",
        multiprocessors=facts.multi_processor_count,
        shared_memory=getattr(facts, "shared_memory_per_block_optin", 0) or facts.shared_memory_per_block,
        l2_bytes=facts.L2_cache_size,
    )


def is_capturing() -> bool:
    """Whether this thread is capturing a CUDA graph. It neither imports torch nor opens the GPU."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return bool(cuda and cuda.is_initialized() and cuda.is_current_stream_capturing())
