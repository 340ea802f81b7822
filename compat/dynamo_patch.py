"""Before torch 2.13, Dynamo fails on a kernel with a pruning function that is launched twice, or has heuristics.

Every kernel of ours has such a function, so programs that compile with `triton.autotune` would stop compiling.
"""

import functools
import itertools
import sys
from typing import Any

import torch

_numbers = itertools.count()


def mend_if_in_use() -> None:
    # torch's version compares as a version, not as text.
    if "torch._dynamo.variables.functions" in sys.modules and torch.__version__ < "2.13":
        _mend()


@functools.cache
def _mend() -> None:
    from torch._dynamo.source import AttrSource
    from torch._dynamo.variables.builder import VariableBuilder
    from torch._dynamo.variables.functions import dynamo_triton_hopifier_singleton as tracer

    def track_attribute(value: Any, trace: Any, kernel: Any, attribute: str) -> Any:
        if kernel.kernel_source is None:  # It lost its place in the program, and guards need one.
            globals()[name := f"_kernel_{next(_numbers)}"] = kernel.kernel
            kernel.kernel_source = AttrSource(trace.import_source(__name__), name)
        # Calling the builder reuses what it tracks already.
        return VariableBuilder(trace, AttrSource(kernel.kernel_source, attribute))(value)

    tracer.wrap_user_defined_obj = track_attribute  # type: ignore[method-assign, assignment]
