"""What differs between a GPU and the rehearsal. It imports nothing of tiletune's, as Triton's programs use it too."""

import os

import torch

ON_GPU = os.environ.get("TRITON_INTERPRET") != "1"
DEVICE = "cuda" if ON_GPU else "cpu"
# The interpreter cannot multiply bf16 tiles.
DTYPE = torch.bfloat16 if ON_GPU else torch.float32


def synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def let_triton_tune() -> None:
    """Its timer needs a GPU. Without one every config ties, unlaunched, so the first wins."""
    if not ON_GPU:
        from triton.runtime.autotuner import Autotuner

        Autotuner.do_bench = staticmethod(lambda call, quantiles: [1.0] * len(quantiles))


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest difference, as a share of the largest expected value."""
    return float((found.float() - expected.float()).abs().max() / expected.float().abs().max())
