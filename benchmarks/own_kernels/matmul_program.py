"""Multiplies matrices of ten shapes, once each, under the autotuner that its argument names."""

import json
import sys
from typing import Any

import torch
import triton

from benchmarks.own_kernels import first_use, kernels
from benchmarks.own_kernels.device import DEVICE, DTYPE, ON_GPU, let_triton_tune, relative_error

# Llama 3 8B's projection to queries, keys and values, and its down projection.
TOKENS = (64, 256, 1024, 2048, 4096) if ON_GPU else (16, 40)
WEIGHTS = ((4096, 6144), (14336, 4096)) if ON_GPU else ((48, 32),)


def main() -> None:
    if sys.argv[1] == "tiletune":
        from tiletune.client import autotune
    else:
        let_triton_tune()
        autotune = triton.autotune
    kernel = autotune(kernels.MATMUL_CONFIGS, key=["M", "N", "K"])(kernels.matmul)

    torch.manual_seed(0)
    weights = [torch.randn(size, dtype=DTYPE, device=DEVICE) for size in WEIGHTS]
    products = [(b.new_empty(m, len(b)).normal_(), b, b.new_zeros(m, b.shape[1])) for b in weights for m in TOKENS]
    launched: list[dict[str, Any]] = []

    def launch() -> None:
        for a, b, c in products:
            shape = {"M": len(a), "N": b.shape[1], "K": len(b)}
            kernel[kernels.matmul_grid](a, b, c, *shape.values(), *a.stride(), *b.stride(), *c.stride())
            launched.append({"shape": shape, "config": kernel.best_config.all_kwargs()})

    found = first_use.timed(launch)
    errors = [relative_error(c, a.float() @ b.float()) for a, b, c in products]
    print(json.dumps(found | {"launched": launched, "errors": errors}))


if __name__ == "__main__":
    main()
