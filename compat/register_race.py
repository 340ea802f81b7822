"""Tells whether Triton has compiled a product so that the next step of its loop may overwrite an operand in use.

On Hopper such a binary is wrong only now and then, so no check of its results can clear it.
"""

import re
from typing import Any

FIRST_SAFE_TRITON = (3, 9)
REASON = (
    "this Triton lets its loop overwrite a product's operand while the GPU still reads it, so it may be wrong now and "
    "then; use Triton 3.9 or later, or a config with num_stages=1"
)
# A product with an operand in registers, and then a wait that leaves products running.
_PATTERN = re.compile(r"warp_group_dot [^\n]*dot_op[^\n]*\n[^\n]*warp_group_dot_wait [^\n]*pendings = [1-9]")


def is_in(ttgir: str) -> bool:
    return _PATTERN.search(ttgir) is not None


def may_race(binary: Any) -> bool:
    """A Gluon kernel, whose source is already at that stage, places its own waits."""
    import triton

    is_affected = tuple(map(int, triton.__version__.split(".")[:2])) < FIRST_SAFE_TRITON
    return is_affected and binary.src.ext != "ttgir" and is_in(binary.asm.get("ttgir", ""))
