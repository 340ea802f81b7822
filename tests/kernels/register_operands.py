"""Prints the launches on sm_90 in which a product may read registers while its loop's next step writes them.

Triton 3.6 then gives wrong results now and then. With `all` it takes a config of every algorithm, layout and dtype.
"""

import itertools
import re
import sys
from unittest import mock

import torch
import triton
from triton.backends.nvidia.compiler import CUDABackend

from tests.kernels.cross_compile import LAYER, PRODUCT, SEQUENCES, TARGETS
from tiletune.client.registry import load_kernels
from tiletune.compat import register_race
from tiletune.compat.compiler import aim_at
from tiletune.core.spaces.moe_tilings import tiling_of
from tiletune.kernels.moe import grouped

BOTH = (False, True)
QUICK = [("moe", LAYER | {"tokens": 16}), ("moe", LAYER | {"tokens": 128, "weights": "mxfp4"})]
OTHERS = [
    *(
        ("moe", LAYER | {"tokens": tokens, "width": 256} | options)
        for tokens in (8, 32, 128, 1024)
        for options in (
            {}, {"transposed": True}, {"activation": "gpt_oss"}, {"activation": "gpt_oss", "transposed": True},
            {"activation": "relu2"}, {"weights": "fp8_block"}, {"weights": "mxfp4"},
            {"weights": "mxfp4", "dtype": "float16"},
        )
    ),
    *(
        ("blocksparse", PRODUCT | {"mode": mode, "block": block, "trans_a": first, "trans_b": second} | dtype)
        for mode, block, first, second in itertools.product(("sdd", "dsd"), (16, 64), BOTH, BOTH)
        for dtype in ({"dtype": "bfloat16"}, {"dtype": "float32", "tf32": True})
    ),
    *(
        ("attention", SEQUENCES | {"headdim": 128, "dtype": "bfloat16"} | options)
        for options in ({}, {"lengths": "packed"}, {"block": 128}, {"headdim": 64, "causal": False})
    ),
]  # fmt: skip


class Lowered(Exception):
    pass


def stop(backend, module, *_):
    raise Lowered(str(module))


def algorithm(name, config):
    if name == "moe":
        return tuple((tiling.kind, tiling.m) for tiling in (tiling_of(config, "up"), tiling_of(config, "down")))
    if "SPECIALISE" in config:
        return config.get("HOLD"), config.get("STRIPS")
    heights = config.get("TILE_M", 0) >= 64, config.get("TILE_K", 0) > 64
    return config.get("TMA"), config.get("SWAP"), "persistent" in config["schedule"], *heights


def outlives_its_operand(ttgir):
    """Gluon places its own waits. One for all products has to come before an operand is made, or the step ends."""
    loops, running_in = [], None
    for line in ttgir.splitlines():
        depth = len(line) - len(line.lstrip())
        loops = [each for each in loops if each < depth] + [depth] * ("scf.for" in line)
        if "warp_group_dot_wait" in line:
            running_in = None if "pendings = 0" in line else running_in
        elif re.search("warp_group_dot .*isAsync = true.*dot_op", line):
            running_in = len(loops)
        elif running_in is not None and (len(loops) < running_in or re.search("-> tensor<[^>]*dot_op", line)):
            return True
    return False


def main(takes_all):
    aim_at(TARGETS["sm_90"])
    run, texts, grouped._WITHOUT_A_GPU = triton.JITFunction.run, [], (132, 232_448)

    def lower(function, *arguments, **options):
        try:
            if re.search("product|attend", function.__name__):
                run(function, *arguments, **options | {"warmup": True})
        except Lowered as lowered:
            texts.append(str(lowered))

    with mock.patch.object(CUDABackend, "make_llir", stop), mock.patch.object(triton.JITFunction, "run", lower):
        for name, axes in QUICK + OTHERS * takes_all:
            shape = (tunable := load_kernels()[name]).spec.shape(axes)
            configs = tunable.configs(shape) if takes_all else [tunable.default(shape)]
            inputs = tunable.make_inputs(shape, torch.device("cpu"))
            for config in {algorithm(name, each): each for each in configs}.values():
                texts.clear()
                tunable.launch(config, *inputs)
                assert texts or "vectors" in config["up_kind"]
                if any(map(outlives_its_operand if "SPECIALISE" in config else register_race.is_in, texts)):
                    print(name, axes, config, flush=True)


if __name__ == "__main__":
    main("all" in sys.argv)
