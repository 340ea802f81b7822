"""Checks configs of a product as the tuner does, for a Hopper GPU that is not here, and prints the verdicts."""

import torch
import triton
import triton.language as tl
from triton.compiler import CompiledKernel

from tiletune.compat.compiler import aim_at
from tiletune.compat.dry_runs import Target
from tiletune.tuner.measure.case import Case


@triton.jit
def product(a_ptr, b_ptr, out_ptr, k, COMPUTES: tl.constexpr):
    rows, sums = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for start in range(0, k, 64):
        places = rows[:, None] * k + start + rows[None, :]
        a = tl.load(a_ptr + places)
        sums = tl.dot(a * 3 if COMPUTES else a, tl.trans(tl.load(b_ptr + places)), sums)
    tl.store(out_ptr + rows[:, None] * 64 + rows[None, :], sums)


class AlwaysRight(Case):
    """Nothing runs, so only a look at the binary can fail a config."""

    def __init__(self):
        self.inputs = self.scratch = [*torch.zeros(2, 64, 256).half(), torch.zeros(64, 64)]

    def launch(self, config, *tensors):
        product[(1,)](*tensors, 256, **config)

    def difference(self, *_):
        return None

    damage = prepare_checks = run_reference = undeclared_write = difference


def pretend_to_load(binary):
    binary._run, binary.function = lambda *call: None, binary.hash


if __name__ == "__main__":
    aim_at(Target("cuda", 90, 32))
    CompiledKernel._init_handles = pretend_to_load
    for computes, stages in ((True, 3), (True, 1), (False, 3)):
        trial = AlwaysRight().check({"COMPUTES": computes, "num_stages": stages})
        print(trial.status.value, "now and then" in (trial.reason or ""))
