"""Compiles every helper for GPUs that are not here, and prints the assembly of the kernels that wait or assert."""

import json
import sys

import triton
import triton.language as tl
from triton.runtime.jit import MockTensor

from tiletune.compat.compiler import aim_at
from tiletune.compat.dry_runs import Target
from tiletune.kernels import helpers

TARGETS = {"sm_90": Target("cuda", 90, 32), "sm_80": Target("cuda", 80, 32), "gfx942": Target("hip", "gfx942", 64)}


@triton.jit
def on_floats(x_ptr, one):
    places = tl.arange(0, 4)[:, None] * 4 + tl.arange(0, helpers.constexpr_next_power_of_2(3))[None, :]
    x = tl.load(x_ptr + places, other=helpers.if_mask(None, 0))
    tl.static_assert(helpers.is_floating(x))
    x, order = helpers.sort_with_index(x, places, one, stable=True, descending=True)
    x, exponent = helpers.frexp(helpers.minimum(helpers.maximum(x, 0), x * x))
    x, order = helpers.minimum_with_index(x, order, x * x, exponent)
    x, order = helpers.maximum_with_index(x, order, x * x, exponent)
    least, least_index = helpers.min_with_index(x, order, 1)
    most, most_index = helpers.max_with_index(x, order, 1)
    row = least + most + least_index + most_index + helpers.min2(x, 1) + helpers.max2(x, 1) + helpers.prod(x, 1)
    row += helpers.any(x, 1) + helpers.select_one(x, order == 0, 1)
    x = helpers.exp(x.to(tl.float32), False)
    most, total = helpers.online_softmax_combine(x, x, x * x, True)
    most, total = helpers.online_softmax_reduce(most, total, 1, True)
    mean, m2, weight = helpers.welford_reduce(x * x, x, x, x, one == 0)
    mean, m2, weight = helpers.welford(mean, m2, weight, 1)
    mean, m2, weight = helpers.welford_combine(mean, m2, weight, most, total, row)
    tl.store(x_ptr + tl.arange(0, 4), mean + m2 + weight)


@triton.jit
def on_integers(x_ptr, one):
    x = helpers.promote_to_tensor(tl.load(x_ptr))
    x = helpers.div_floor_integer(x, one + 2) + helpers.remainder_integer(one, x)
    x += helpers.bucketize_binary_search(x, x_ptr, one, one, one, 0, tl.int32, True, x_ptr, one, 0)
    x += tl.load(x_ptr + helpers.bucketize_binary_search(x, x_ptr, 0, 0, 1, 0, tl.int32, True, None, None, None))
    pack = helpers.pack_value_flag(x, one, tl.uint32, tl.uint64) + helpers.randint64(one, x, one, 10).to(tl.uint64)
    x = helpers.unpack_value(pack, tl.int32, tl.uint32) + helpers.unpack_flag(pack, tl.int32)
    tl.store(x_ptr + tl.arange(0, 1), helpers.device_assert_then(x > 0, "not positive", x))


@triton.jit
def scan(x_ptr, scratch_ptr):
    x, index = tl.load(x_ptr), tl.program_id(0)
    prefix = helpers.exclusive_scan_decoupled_lookback(scratch_ptr, x, index, helpers.maximum, tl.uint32, tl.uint64)
    tl.store(x_ptr, prefix)


@triton.jit
def scan_64(x_ptr, scratch_ptr):
    x, index = tl.load(x_ptr), tl.program_id(0)
    tl.store(x_ptr, helpers.exclusive_scan_decoupled_lookback_64(scratch_ptr, x, index, helpers.maximum))


@triton.jit
def barrier(sem_ptr):
    helpers.x_grid_barrier(sem_ptr)


def compile_for(target):
    aim_at(target)
    launches = [
        (on_floats, MockTensor(tl.bfloat16), 1),
        (on_integers, MockTensor(tl.int32), 1),
        (scan, MockTensor(tl.float32), MockTensor(tl.uint64)),
        (scan_64, MockTensor(tl.float64), MockTensor(tl.uint64)),
        (barrier, MockTensor(tl.uint32)),
    ]
    form = "ptx" if target.backend == "cuda" else "amdgcn"
    report = {
        kernel.__name__: kernel.run(*arguments, grid=(1,), warmup=True).asm[form] for kernel, *arguments in launches
    }
    if target == TARGETS["sm_90"]:
        report["debugged"] = on_integers.run(*launches[1][1:], grid=(1,), warmup=True, debug=True).asm[form]
    return {**report, "warp_size": helpers.get_backend_options()["warp_size"]}


if __name__ == "__main__":
    reports = {name: compile_for(TARGETS[name]) for name in sys.argv[1:]}
    print(json.dumps({**reports, "imported_inductor": "torch._inductor" in sys.modules}))
