"""A program whose configs release 0.1.0 misjudged. `tiletune tune --run` of that release wrote `misjudged.db.gz`."""

import torch
import triton
import triton.language as tl

from tiletune.client import autotune


@autotune({"BLOCK": [16, 512]}, ["n"], name="misjudged.step")
@triton.jit
def step(w_ptr, n, BLOCK: tl.constexpr):
    """The larger block updates nothing, and passed."""
    for start in range(0, n // BLOCK * BLOCK, BLOCK):
        places = w_ptr + start + tl.arange(0, BLOCK)
        tl.store(places, (tl.load(places).to(tl.float32) + 0.00390625).to(tl.float16))


@autotune({"BLOCK": [16, 128, 256]}, ["n"], name="misjudged.block_sums")
@triton.jit
def block_sums(x_ptr, sums_ptr, n, BLOCK: tl.constexpr):
    """All blocks are right, and the larger ones were barred."""
    tl.store(sums_ptr + tl.program_id(0), tl.sum(tl.load(x_ptr + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))))


def main():
    """Whether all weights moved, and the block that the sums took."""
    before, sums = (1.5 + torch.rand(256) / 4).half(), torch.zeros(16)
    step[(1,)](weights := before.clone(), 256)
    block_sums[lambda meta: (256 // meta["BLOCK"],)](x := torch.rand(256), sums, 256)
    torch.testing.assert_close(sums.sum(), x.sum())
    return bool((weights != before).all()), block_sums.best_config.kwargs["BLOCK"]


if __name__ == "__main__":
    main()
