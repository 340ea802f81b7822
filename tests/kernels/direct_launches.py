"""Checks, for a GPU that is not here, that a launcher makes the same calls to the driver as Triton's own path."""

import itertools

import torch
import triton
import triton.language as tl
from triton.compiler import CompiledKernel

from benchmarks.calls import recorded_launches
from tiletune.compat.compiler import aim_at
from tiletune.compat.direct_launch import Launcher
from tiletune.compat.dry_runs import Target, watch_launches
from tiletune.compat.sole_launch import capped_launcher_for, sole_launcher_for


@triton.jit
def fill(pointers, size, VALUE: tl.constexpr, ARCH: tl.constexpr):
    tl.store(pointers[0] + tl.arange(0, 128), VALUE, mask=tl.arange(0, 128) < size)


def main():
    aim_at(Target("cuda", 90, 32))
    calls, is_direct = [], []

    def pretend_to_load(binary):
        def run(*call):
            calls.append((*call[:6], call[9][0].data_ptr(), *call[10:]))
            is_direct.append(call[7] is None)

        binary._run, binary.function = run, binary.hash

    CompiledKernel._init_handles = pretend_to_load
    floats, launch = torch.empty(9), Launcher(0)
    cases = [((floats,), size, 1, 4, True) for size in (1, 3, 5, 16, 2**31 + 1)]
    cases += [((floats[1:],), 3, 1, 4, True), ((floats.half(),), 3, 1, 4, True)]
    cases += [((floats,), 3, 2, 4, True), ((floats,), 3, 1, 2, True), ((floats,), 3, 1, 4, False)]
    for again, (pointers, size, value, warps, fusion) in itertools.product([False, True], cases):
        fill[(7,)](pointers, size, value, 90, num_warps=warps, enable_fp_fusion=fusion, launch_pdl=True)
        launch(fill, 7, (pointers, size), (value,), warps, fusion)
        assert calls[-1] == calls[-2], calls[-2:]
        assert is_direct[-1] == (again or size == 5)

    for launcher, options in (
        (sole_launcher_for(floats.device), {}),
        (capped_launcher_for(floats.device, 56), {"maxnreg": 56}),
    ):
        fill[(7,)]((floats,), 3, 1, 90, num_warps=4, enable_fp_fusion=True, **options)
        launcher(fill, 7, ((floats,), 3), (1,), 4)
        assert calls[-1] == calls[-2], calls[-2:]

    for watcher in (recorded_launches(), watch_launches(dry=False)):
        with watcher:
            launch(fill, 7, ((floats,), 3), (1,), 4)
    triton.knobs.runtime.launch_enter_hook.add(print)
    launch(fill, 7, ((floats,), 3), (1,), 4)
    assert not any(is_direct[-3:])
    print(len({call[4] for call in calls}), "binaries")


if __name__ == "__main__":
    main()
