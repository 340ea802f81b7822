"""Each built-in kernel as a program calls it, and its peer, both on the inputs that its declaration makes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from triton.runtime.jit import KernelInterface

from tiletune.kernels.blocksparse import matmul
from tiletune.kernels.routing import routing
from tiletune.kernels.swiglu import PrecisionConfig, swiglu

Call = Callable[..., Any]


class Calls(NamedTuple):
    ours: Call
    make_peer: Callable[[], Call]


def calls_for(kernel: str, inputs: Sequence[Any]) -> Calls:
    return {"routing": _routing, "swiglu": _swiglu, "blocksparse": _blocksparse}[kernel](*inputs)


def _routing(*_: Any) -> Calls:
    def make_peer() -> Call:
        from triton_kernels.routing import routing as peer

        return lambda logits, k, sm_first, *_: peer(logits, k, sm_first)

    return Calls(routing, make_peer)


def _swiglu(*_: Any) -> Calls:
    def make_peer() -> Call:
        from triton_kernels import swiglu as peer

        return lambda a, alpha, limit: peer.swiglu(a, alpha, peer.PrecisionConfig(limit))

    return Calls(
        lambda a, alpha, limit, config=None: swiglu(a, alpha, PrecisionConfig(limit), config=config), make_peer
    )


def _blocksparse(plan: Any, a: Any, *_: Any) -> Calls:
    arguments = plan.layout.long(), plan.block, plan.mode, a.device, plan.trans_a, plan.trans_b, plan.trans_c

    def make_peer() -> Call:
        from old_blocksparse import matmul as old_matmul

        old_op = old_matmul(*arguments)
        return lambda _plan, a, b, _tf32: old_op(a, b)

    op = matmul(*arguments)
    return Calls(lambda _plan, a, b, _tf32, config=None: op(a, b, config=config), make_peer)


@contextlib.contextmanager
def recorded_launches() -> Iterator[list[tuple[Any, ...]]]:
    """The kernel, grid, scalar arguments and options of each Triton launch in the block."""
    launches, real = [], KernelInterface.__getitem__

    def recording(kernel: Any, grid: Any) -> Call:
        def launch(*args: Any, **options: Any) -> Any:
            launches.append((kernel.__name__, grid, [arg for arg in args if isinstance(arg, int)], options))
            return real(kernel, grid)(*args, **options)

        return launch

    KernelInterface.__getitem__ = recording
    try:
        yield launches
    finally:
        KernelInterface.__getitem__ = real
