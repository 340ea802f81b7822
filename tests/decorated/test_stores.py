"""Which arguments may be spoiled before a check, even if they hold integers."""

import triton
import triton.language as tl

from tests.decorated.toys import double
from tiletune.tuner.checking.stores import is_never_read


@triton.jit
def uses_pointers(stored, loaded, looped, locked, passed, described, paired):
    place = stored + 1
    for _ in range(2):
        tl.store(place, tl.load(loaded).to(stored.dtype.element_ty) + tl.load(late))  # noqa: F821
        late = looped  # noqa: F841
    tl.atomic_cas(locked, 0, 1)
    double(passed)
    described.store([0], described.load([0]))
    first, _ = paired, 0
    tl.load(first)


def test_an_argument_that_any_call_may_read_counts_as_read():
    assert [name for name in uses_pointers.arg_names if is_never_read(uses_pointers, name)] == ["stored"]
