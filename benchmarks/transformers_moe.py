"""Four layers of Qwen3-30B-A3B with random weights in transformers, with our experts and with its own.

It tunes nothing, so `tiletune` launches what this environment is served. With no GPU it rehearses on a tiny model.
"""

import argparse
import copy
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import report, table, write_report

OURS, PEER = "tiletune", "grouped_mm"
QWEN3 = {
    "vocab_size": 151936, "hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128,
    "num_experts_per_tok": 8, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
    "norm_topk_prob": True, "num_hidden_layers": 4,
}  # fmt: skip
TINY = QWEN3 | {"vocab_size": 64, "hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 8, "head_dim": 8}
TINY |= {"num_experts_per_tok": 2, "num_hidden_layers": 2}
# The sequences, and the new tokens of each. A decode step follows a context.
STEPS, TINY_STEPS, CONTEXT = [(1, 1), (32, 1), (1, 512), (1, 4096)], [(1, 1), (1, 8)], 128
ROUNDS, CALLS = 7, 5
# Of a layer's output, by its norm. Rounding to bf16 four times gives about 0.004.
LARGEST_ERROR = 0.01

Call = Callable[[], Any]
Row = dict[str, Any]


def build_model(on_gpu: bool) -> Any:
    # transformers imports a package `kernels`, which the checkout's folder of that name would hide.
    sys.path.sort(key=lambda folder: Path(folder).resolve() == Path(__file__).resolve().parents[1])
    import transformers

    from tiletune.integrations.transformers import register

    register()
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(**(QWEN3 if on_gpu else TINY))
    with torch.device("cuda" if on_gpu else "cpu"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if on_gpu else torch.float16)


def exact_experts(model: Any) -> list[torch.nn.Module]:
    """Each layer's, in fp32 and with transformers' plain loop."""
    copies = [copy.deepcopy(layer.mlp.experts).float() for layer in model.model.layers]
    for each in copies:
        each.config._experts_implementation = "eager"
    return copies


def make_step(model: Any, sequences: int, length: int) -> Call:
    def draw(count: int) -> torch.Tensor:
        return torch.randint(model.config.vocab_size, (sequences, count), device=model.device)

    ids = draw(length)
    if length > 1:
        return lambda: model(ids, use_cache=True, logits_to_keep=1)
    model.set_experts_implementation(PEER)
    cache = model(draw(CONTEXT), use_cache=True, logits_to_keep=1).past_key_values

    def decode() -> None:
        model(ids, past_key_values=cache, use_cache=True)
        cache.crop(-1)  # cuDNN's attention takes tens of milliseconds to plan each new length.

    return decode


def check(model: Any, exact: list[torch.nn.Module], step: Call) -> tuple[float, list[torch.Tensor]]:
    """The largest error of any layer's experts in a step, and each block's input.

    Logits would not do, as one rounding can change a later layer's picks.
    """
    calls, inputs, hooks = [], [], []
    for layer in model.model.layers:
        hooks.append(layer.mlp.register_forward_pre_hook(lambda _, given: inputs.append(given[0])))
        hooks.append(layer.mlp.experts.register_forward_hook(lambda _, given, out: calls.append((*given, out))))
    step()
    for hook in hooks:
        hook.remove()
    errors = []
    for experts, (x, ids, gates, out) in zip(exact, calls, strict=True):
        expected = experts(x.float(), ids, gates.float())
        errors.append((out - expected).norm() / expected.norm())
    return torch.stack(errors).max().item(), inputs


def in_turns(model: Any, calls: Mapping[str, Call]) -> dict[str, float]:
    """Median µs by the wall clock, until the GPU has finished."""
    wait, rounds, count = (torch.cuda.synchronize, ROUNDS, CALLS) if model.device.type == "cuda" else (list, 1, 1)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            model.set_experts_implementation(name)
            call()
            wait()
            started = time.perf_counter()
            for _ in range(count):
                call()
            wait()
            samples[name].append((time.perf_counter() - started) * 1e6 / count)
    return {name: statistics.median(times) for name, times in samples.items()}


def per_block(model: Any, calls: Mapping[str, Call]) -> dict[str, float]:
    return {name: us / len(model.model.layers) for name, us in in_turns(model, calls).items()}


def captured(model: Any, name: str, call: Call) -> Call:
    model.set_experts_implementation(name)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph.replay


def measure(
    model: Any, exact: list[torch.nn.Module], names: list[str], sequences: int, length: int
) -> tuple[Row, Call]:
    """Also returns a call of the blocks."""
    from tiletune.client import explain

    step, errors, layers, config = make_step(model, sequences, length), {}, model.model.layers, model.config
    for name in names:
        model.set_experts_implementation(name)
        errors[name], inputs = check(model, exact, step)

    def blocks() -> None:
        """All of them in a row, so that none finds its weights in the cache."""
        for layer, x in zip(layers, inputs, strict=True):
            layer.mlp(x)

    block_us = per_block(model, dict.fromkeys(names, blocks))
    us = {"block": block_us, "step": in_turns(model, dict.fromkeys(names, step))}
    sizes = {"hidden": config.hidden_size, "width": config.moe_intermediate_size, "experts": config.num_experts}
    answer = explain(
        "moe", tokens=sequences * length, topk=config.num_experts_per_tok, dtype=model.dtype, **sizes
    ).answer
    title = f"prefill of {length}" if length > 1 else f"decode of {sequences}"
    return {"step": title, "us": us, "errors": errors, "match": answer.match, "config": answer.config}, blocks


def describe(rows: list[Row], names: list[str]) -> list[str]:
    times = [
        [
            row["step"],
            what,
            *(f"{us[name]:,.0f}" if name in us else "" for name in names),
            f"{us[PEER] / us[OURS]:.2f}×",
        ]
        for row in rows
        for what, us in row["us"].items()
    ]
    errors = [[row["step"], row["match"], *(f"{row['errors'][name]:.4f}" for name in names)] for row in rows]
    return [
        table(["tokens", "timed", *(f"{name} µs" for name in names), f"speed-up over {PEER}"], times),
        table(["tokens", "config", *(f"{name} error" for name in names)], errors),
    ]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.transformers_moe", description=__doc__)
    parser.add_argument("output", type=Path)
    output, on_gpu = parser.parse_args().output, torch.cuda.is_available()
    if not on_gpu:
        os.environ["TRITON_INTERPRET"] = "1"
    model = build_model(on_gpu).eval()

    import transformers
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    from tiletune.integrations.transformers import experts

    names = [name for name in (OURS, PEER, "auto") if name in ALL_EXPERTS_FUNCTIONS]
    exact = exact_experts(model)
    measured = [measure(model, exact, names, *step) for step in (STEPS if on_gpu else TINY_STEPS)]
    rows = [row for row, _ in measured]
    # Graphs come last, as a capture that fails can leave the GPU unusable.
    try:
        for row, blocks in measured if on_gpu else ():
            replays = {name: captured(model, name, blocks) for name in (OURS, PEER)}
            row["us"]["block in a CUDA graph"] = per_block(model, replays)
    finally:
        parts = rows, f"transformers {transformers.__version__}", *describe(rows, names)
        if on_gpu:
            report(output, "transformers_moe", *parts)
        else:
            write_report(output, "transformers_moe", "A rehearsal in the interpreter: the times mean nothing.", *parts)
    if experts._logged:
        sys.exit("tiletune's layer did not run, so its times are transformers' own")
    if not all(row["errors"][OURS] < LARGEST_ERROR for row in rows):
        sys.exit(f"tiletune's error is not below {LARGEST_ERROR}")


if __name__ == "__main__":
    main()
