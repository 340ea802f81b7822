"""Tunes sdd or the MoE layer on our configs, with `triton.autotune` or with Helion. Prints the choice as JSON."""

import argparse
import json
from types import SimpleNamespace
from typing import Any

import torch
import triton

from benchmarks import peers
from benchmarks.tuning.spaces import WIDE_SDD
from tiletune.core.spaces.moe_tilings import PRODUCTS, tiling_of
from tiletune.core.values import Config, canonical
from tiletune.kernels.blocksparse.plan import output_shape
from tiletune.kernels.blocksparse.scheduling import tile_order
from tiletune.kernels.blocksparse.sparse_result import sampled_product
from tiletune.kernels.blocksparse.tables import Walk
from tiletune.kernels.blocksparse.tuning import BLOCKSPARSE
from tiletune.kernels.moe.tuning import MOE
from tiletune.kernels.shared.descriptors import source_of


def with_triton(configs: list[Config], inputs: Any) -> tuple[Config, int]:
    plan, a, b, _ = inputs
    out, (m, k) = a.new_empty(output_shape(plan, a, b)), a.shape[2:]
    grids: dict[int, tuple[int]] = {}

    def as_triton_config(config: Config) -> triton.Config:
        """It also holds the arguments that the launcher derives from a config."""
        tile_m, tile_n, tile_k, tma = config["TILE_M"], config["TILE_N"], config["TILE_K"], config["TMA"]
        arguments = {name: config[name] for name in ("TILE_M", "TILE_N", "TILE_K", "HALVE")}
        programs, order = tile_order(config, plan, Walk(False, tile_m, tile_n), out, 1, (k, m + b.shape[3]))
        arguments |= dict(zip(("tasks_at", "task_step", "schedule"), order, strict=True))
        grids[id(arguments["schedule"])] = (programs,)
        arguments["A_FORM"] = source_of(a, tile_m, tile_k, tma)[1]
        arguments["B_FORM"] = source_of(b, tile_k, tile_n, tma and tile_n == plan.block)[1]
        return triton.Config(arguments | {"STAGES": config["num_stages"]}, num_warps=config["num_warps"])

    sources = {
        "a_source": lambda given: source_of(a, given["TILE_M"], given["TILE_K"], given["A_FORM"])[0],
        "b_source": lambda given: source_of(b, given["TILE_K"], given["TILE_N"], given["B_FORM"])[0],
    }
    choices = [as_triton_config(config) for config in configs]
    kernel = triton.autotune(choices, key=[])(triton.heuristics(sources)(sampled_product))
    kernel[lambda arguments: grids[id(arguments["schedule"])]](
        out_ptr=out,
        table_ptr=plan.tables,
        m=m,
        k=k,
        strides=(a.stride(), b.stride(), out.stride()),
        BLOCK=plan.block,
        SWAP=False,
        PRECISION="ieee",
        ARCH=0,
    )
    torch.cuda.synchronize()
    return configs[choices.index(kernel.best_config)], len(configs)


def with_helion(configs: list[Config], inputs: Any) -> tuple[Config, int]:
    peers.make_importable()
    from helion.autotuner import EnumFragment
    from helion.autotuner.external import autotune

    plan, a, b, tf32 = inputs
    values = {name: tuple(dict.fromkeys(config[name] for config in configs)) for name in configs[0]}
    legal, tried = {canonical(config) for config in configs}, set()

    def launch(config: Config, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        if canonical(config) not in legal:
            raise triton.OutOfResources(1, 0, "registers")  # Helion skips such a config at once.
        tried.add(canonical(config))
        return BLOCKSPARSE.launch(config, plan, a, b, tf32)

    best = autotune(
        tunables={name: EnumFragment(choices) for name, choices in values.items()},
        compile_fn=lambda config: lambda a, b: launch({name: config[name] for name in values}, a, b),
        args=(a, b),
        algorithm="LFBOTreeSearch",
        autotune_benchmark_subprocess=False,  # Its subprocess can load only code that Helion generated.
    )
    return {name: best[name] for name in values}, len(tried)


def layer_with_triton(configs: list[Config], inputs: Any) -> tuple[Config, int]:
    """The layer is several kernels, so Triton's tuner is given its launcher in the place of one.

    It tunes one product after the other, as it would with a decorator on each kernel.
    """

    def run(NUMBER: int, **_: Any) -> None:
        MOE.launch(configs[NUMBER], *inputs)

    best, tried = configs[0], 0
    for other in reversed(PRODUCTS):
        numbers = [at for at, each in enumerate(configs) if tiling_of(each, other) == tiling_of(best, other)]
        choices = [triton.Config({"NUMBER": number}) for number in numbers]
        layer = triton.autotune(choices, key=[])(SimpleNamespace(fn=run, run=run, arg_names=[]))
        layer[(1,)]()
        best, tried = configs[layer.best_config.kwargs["NUMBER"]], tried + len(choices)
    torch.cuda.synchronize()
    return best, tried


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tuner", choices=["triton", "helion"])
    parser.add_argument("kernel", choices=(kernels := {each.name: each for each in (BLOCKSPARSE, WIDE_SDD, MOE)}))
    parser.add_argument("shape", type=json.loads)
    arguments = parser.parse_args()
    kernel = kernels[arguments.kernel]
    tune = with_helion if arguments.tuner == "helion" else layer_with_triton if kernel is MOE else with_triton
    shape = kernel.spec.shape(arguments.shape)
    torch.manual_seed(0)
    config, tried = tune(kernel.configs(shape), kernel.make_inputs(shape, torch.device("cuda")))
    print("\n" + json.dumps({"config": config, "tried": tried}))


if __name__ == "__main__":
    main()
