"""Runs Liger's fused MoE, unedited, forward and backward: under `triton`, under `tiletune`, or `both` side by side."""

import functools
import importlib
import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import peers
from benchmarks.own_kernels import first_use
from benchmarks.own_kernels.device import DEVICE, DTYPE, ON_GPU, let_triton_tune, relative_error, synchronize

# A layer of Qwen3-30B-A3B.
TOKENS, EXPERTS, TOP, HIDDEN, INNER = (4096, 128, 8, 2048, 768) if ON_GPU else (4, 2, 2, 32, 16)
ROUNDS, STEPS = (51, 3) if ON_GPU else (2, 1)
MODULE = "liger_kernel.ops.fused_moe"
RESULTS = ("output", "gradient of x", "gradient of gate_up", "gradient of down", "gradient of the routing weights")


class Layer:
    def __init__(self) -> None:
        torch.manual_seed(0)
        random = functools.partial(torch.randn, dtype=DTYPE, device=DEVICE)
        scores, self._chosen = torch.randn(TOKENS, EXPERTS, device=DEVICE).topk(TOP)
        self._chosen, self._upstream = self._chosen.int(), random(TOKENS, HIDDEN)
        gate_up, down = random(EXPERTS, 2 * INNER, HIDDEN) / HIDDEN**0.5, random(EXPERTS, HIDDEN, INNER) / INNER**0.5
        leaves = random(TOKENS, HIDDEN), gate_up, down, scores.softmax(1).to(DTYPE)
        self._leaves = [each.requires_grad_() for each in leaves]

    def forward(self, liger: Any) -> torch.Tensor:
        x, gate_up, down, weights = self._leaves
        return liger.LigerFusedMoEFunction.apply(x, gate_up, down, self._chosen, weights)

    def step(self, liger: Any) -> list[torch.Tensor]:
        output = self.forward(liger)
        return [output.detach(), *torch.autograd.grad(output, self._leaves, self._upstream)]


def import_liger(tuner: str) -> Any:
    if tuner == "tiletune":
        from tiletune.client import install

        install()
    else:
        let_triton_tune()
    return importlib.import_module(MODULE)


def compare() -> dict[str, Any]:
    copies = {"triton": import_liger("triton")}
    del sys.modules[MODULE], sys.modules[f"{MODULE}_kernels"]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "tiletune cannot take over")  # The first copy is meant to stay Triton's.
        copies["tiletune"] = import_liger("tiletune")
    kernels = {
        tuner: {name: each for name, each in vars(liger).items() if hasattr(each, "configs")}
        for tuner, liger in copies.items()
    }
    for tuner, found in kernels.items():
        assert {type(each).__module__.partition(".")[0] for each in found.values()} == {tuner}

    layer = Layer()
    expected = layer.step(copies["triton"])
    # Triton's second run shows how much atomics alone change the results.
    errors = {
        tuner: dict(zip(RESULTS, map(relative_error, layer.step(liger), expected), strict=True))
        for tuner, liger in copies.items()
    }
    calls = {"forward": layer.forward, "forward and backward": layer.step}
    return {
        "size": f"{TOKENS} tokens, top {TOP} of {EXPERTS} experts, hidden size {HIDDEN}, inner size {INNER}, {DTYPE}",
        "errors": errors,
        "configs": {tuner: {name: str(k.best_config) for name, k in each.items()} for tuner, each in kernels.items()},
        "times": {name: take_turns(call, copies) for name, call in calls.items()},
    }


def take_turns(call: Callable[[Any], object], copies: dict[str, Any]) -> dict[str, float]:
    """Wall time in ms, as the forward pass waits for the GPU, which a graph cannot hold."""
    samples: dict[str, list[float]] = {tuner: [] for tuner in copies}
    for turn in range(ROUNDS):
        for tuner in sorted(copies, reverse=bool(turn % 2)):
            synchronize()
            started = time.perf_counter()
            for _ in range(STEPS):
                call(copies[tuner])
            synchronize()
            samples[tuner].append((time.perf_counter() - started) * 1e3 / STEPS)
    samples["ratio"] = [ours / theirs for ours, theirs in zip(samples["tiletune"], samples["triton"], strict=True)]
    return {name: statistics.median(values) for name, values in samples.items()}


def main() -> None:
    peers.make_importable()
    if sys.argv[1] == "both":
        print(json.dumps(compare()))
    else:
        liger = import_liger(sys.argv[1])
        print(json.dumps(first_use.timed(functools.partial(Layer().step, liger))))


if __name__ == "__main__":
    main()
