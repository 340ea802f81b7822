"""Replaces `triton.autotune`.

Under `tune --run` the import of Triton calls this, so the module must not be the one that is importing Triton then.
"""

from collections.abc import Callable
from typing import Any


def replace_autotune(decorator: Callable[..., Any]) -> None:
    import triton

    # `triton.runtime.autotuner.autotune` stays: torch.compile wraps the served config with it.
    triton.autotune = triton.runtime.autotune = decorator
