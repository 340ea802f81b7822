"""Which device this process launches on."""

import functools
import sys
from collections.abc import Callable

from tiletune.compat.environment import interpreting, require_libraries
from tiletune.core.devices import INTERPRETER, Device, normal_arch


def gpu_count() -> int:
    if interpreting():
        return 0
    try:
        import torch
    except ModuleNotFoundError:
        require_libraries()
        raise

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
