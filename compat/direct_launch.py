"""Launches a Triton kernel with less host time than `kernel[grid](...)`, by remembering the binary that it chose.

The built-in kernels' build hashes cover this code, names included, so an edit here ends their exact winners.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from triton.runtime import jit

from tiletune.compat.environment import interpreting

HOPPER = tl.constexpr(90)

# Calling a binary is not a public interface of Triton, so later versions get the ordinary launch.
NEWEST_KNOWN_TRITON = (3, 9)


class Launcher:
    """For kernels that begin with `await_earlier_kernels`, and whose parameters end in constants and then ARCH."""

    def __init__(self, index: int) -> None:
        target = None if interpreting() else triton.runtime.driver.active.get_current_target()
        self.arch = target.arch if target and target.backend == "cuda" else 0
        self._options = {"launch_pdl": True} if self.arch >= HOPPER.value else {}
        self._binaries: dict[tuple[Any, ...], Any] = {}
        self._is_direct = self.arch > 0 and tuple(map(int, triton.__version__.split(".")[:2])) <= NEWEST_KNOWN_TRITON
        if self._is_direct:
            self._backend = triton.compiler.make_backend(target)
            self._stream = functools.partial(triton.runtime.driver.active.get_current_stream, index)

    def __call__(
        self,
        kernel: Any,
        programs: int,
        arguments: tuple[Any, ...],
        constants: tuple[Any, ...],
        warps: int,
        fusion: bool = True,
    ) -> None:
        key = None
        if self._is_direct and not _is_watched():
            # Triton's own account of dtypes, alignments and special integers, which a binary may rely on.
            traits = jit.native_specialize_impl(self._backend, arguments, False, True, True)
            key = kernel.fn, traits, constants, warps, fusion
            if binary := self._binaries.get(key):
                code = binary.function, binary.packed_metadata
                binary.run(programs, 1, 1, self._stream(), *code, None, None, None, *arguments, *constants, self.arch)
                return
        options = {"num_warps": warps, "enable_fp_fusion": fusion, **self._options}
        binary = kernel[(programs,)](*arguments, *constants, self.arch, **options)
        if key:
            self._binaries[key] = binary


@functools.cache
def launcher_for(device: torch.device) -> Launcher:
    """`device` is the current one, now and at each launch."""
    return Launcher(device.index)


def _is_watched() -> bool:
    """The tuner and profilers replace Triton's launch path or hook into it, and must see every launch."""
    own, hooks = vars(jit), triton.knobs.runtime
    return bool(
        getattr(jit.JITFunction.run, "__globals__", None) is not own
        or getattr(jit.KernelInterface.__getitem__, "__globals__", None) is not own
        or getattr(hooks.launch_enter_hook, "calls", hooks.launch_enter_hook)
        or getattr(hooks.launch_exit_hook, "calls", hooks.launch_exit_hook)
    )
