"""Hashes a function together with what it calls and the constants it reads.

Comments, docstrings, formatting and line numbers are left out, and the result is the same on every Python version
and in Triton's interpreter. The exception is a function with no source, whose bytecode is hashed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tiletune.core.code_hash import values
from tiletune.core.code_hash.hasher import Hasher
from tiletune.core.code_hash.reach import reach


class HashedCode(NamedTuple):
    digest: str
    is_stale: Callable[[], bool]
    """Whether a jit function was rewritten since, or a value that was read has changed. It takes microseconds."""


def code_hash(*roots: Any, undecorated: Any = None) -> str:
    """The digest of `hashed_code`."""
    return hashed_code(*roots, undecorated=undecorated).digest


def hashed_code(*roots: Any, undecorated: Any = None, supplier: Any = None) -> HashedCode:
    """Follows all code but that of Python, torch, Triton and numpy, and tiletune's only for its own kernels.

    Of the function `undecorated` only the innermost decorator counts, as the others hold its search space.
    `supplier` makes the roots' arguments, so the jit functions that it reaches count too.
    """
    foreign, own = values.foreign_to(roots), values.packages_of(roots)
    supplied = reach([supplier], foreign, own)
    kernels = [code for code, _ in supplied.functions.values() if values.is_jit(code)]
    reached = reach([*roots, *kernels], foreign, own, supplied.assigned)
    hasher = Hasher(roots, undecorated.fn if values.is_jit(undecorated) else undecorated, reached)
    return HashedCode(hasher.digest(), reached.watch.has_changed)
