"""Tunes our sdd kernel, on the same configs, with `triton.autotune` or with Helion. Prints the choice as JSON."""

import argparse
import json
from typing import Any

import torch
import triton

from benchmarks import peers
from tiletune.core.values import Config, canonical
from tiletune.kernels.blocksparse.launcher import tile_order
from tiletune.kernels.blocksparse.plan import output_shape
from tiletune.kernels.blocksparse.sparse_result import sampled_product
from tiletune.kernels.blocksparse.tables import Walk
from tiletune.kernels.blocksparse.tuning import BLOCKSPARSE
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


def main() -> None:
    tuners = {"triton": with_triton, "helion": with_helion}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tuner", choices=tuners)
    parser.add_argument("shape", type=json.loads)
    arguments = parser.parse_args()
    shape = BLOCKSPARSE.spec.shape(arguments.shape)
    torch.manual_seed(0)
    inputs = BLOCKSPARSE.make_inputs(shape, torch.device("cuda"))
    config, tried = tuners[arguments.tuner](BLOCKSPARSE.configs(shape), inputs)
    print("\n" + json.dumps({"config": config, "tried": tried}))


if __name__ == "__main__":
    main()
