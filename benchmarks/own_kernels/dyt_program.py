"""Runs Liger's DyT, unedited, forward and backward, and compares it with plain PyTorch. It needs a GPU."""

import importlib
import json

import torch

from benchmarks import peers
from benchmarks.own_kernels.device import DEVICE, DTYPE, relative_error
from tiletune.client import install

TOKENS, WIDTHS = 8192, (4096, 5000)
RESULTS = ("output", "gradient of x", "gradient of alpha", "gradient of gamma", "gradient of beta")


def main() -> None:
    peers.make_importable()
    install()
    liger, found = importlib.import_module("liger_kernel.ops.dyt"), {}
    torch.manual_seed(0)
    for width in WIDTHS:
        sizes = (TOKENS, width), (1,), (width,), (width,)
        leaves = [torch.randn(size, dtype=DTYPE, device=DEVICE, requires_grad=True) for size in sizes]
        upstream = torch.randn(TOKENS, width, dtype=DTYPE, device=DEVICE)
        x, alpha, gamma, beta = exact = [each.detach().double().requires_grad_() for each in leaves]
        ours, theirs = liger.LigerDyTFunction.apply(*leaves), (alpha * x).tanh() * gamma + beta
        results = ours.detach(), *torch.autograd.grad(ours, leaves, upstream)
        expected = theirs.detach(), *torch.autograd.grad(theirs, exact, upstream.double())
        found[width] = dict(zip(RESULTS, map(relative_error, results, expected), strict=True))
    print(json.dumps(found))


if __name__ == "__main__":
    main()
