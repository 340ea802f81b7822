"""Compiles the warp-specialised kernels for Hopper as a sweep does, and prints their names."""

import re

import torch
import triton

from tests.kernels.cross_compile import BINARIES, PRODUCT, SEQUENCES, TARGETS, without_a_gpu
from tests.kernels.products import in_squares, in_strips
from tests.support.records import H200
from tiletune.client.registry import find_kernel
from tiletune.compat.compiler import aim_at
from tiletune.compat.dry_runs import watch_launches
from tiletune.core.spaces.attention import SPECIALISED
from tiletune.tuner.compile.compiler import Compiler

CASES = [
    ("attention", SEQUENCES | {"headdim": 128, "dtype": "bfloat16"}, SPECIALISED),
    ("attention", SEQUENCES | {"headdim": 64, "causal": False, "dtype": "float16"}, SPECIALISED | {"STRIPS": 3}),
    ("blocksparse", PRODUCT | {"mode": "sdd", "block": 128, "dtype": "float16", "trans_a": True}, in_squares(128, 256)),
    ("blocksparse", PRODUCT | {"mode": "sdd", "block": 64, "dtype": "bfloat16", "trans_b": True}, in_squares(64, 256)),
    ("blocksparse", PRODUCT | {"mode": "dds", "block": 32, "dtype": "float16"}, in_strips(32)),
    ("blocksparse", PRODUCT | {"mode": "dsd", "block": 128, "dtype": "bfloat16", "trans_a": True}, in_strips(128)),
]


def main():
    aim_at(TARGETS["sm_90"])
    from_cache = []
    triton.knobs.compilation.listener = lambda cache_hit, **_: from_cache.append(cache_hit)
    for name, axes, config in CASES:
        tunable = find_kernel(name)
        inputs = tunable.make_inputs(tunable.spec.shape(axes), torch.device("cpu"))
        with watch_launches(dry=True) as planned:
            tunable.launch(config, *inputs)
        (verdict,) = (Compiler([]).compile(request, H200.shared_memory) for request in planned.requests)
        assert verdict[0] == "ok" and (verdict.spilled == 0 or "STRIPS" in config), verdict
        without_a_gpu(tunable.launch, config, *inputs)
        assert from_cache[-1]
        if "STRIPS" in config:  # Its groups have fewer registers, but must spill none in the loop's softmax.
            softmaxes = re.findall(r"DEPBAR.LE gsb0, 0x1(.*?)DEPBAR", BINARIES[-1].asm["sass"], re.DOTALL)
            assert softmaxes and not re.search("STL|LDL", "".join(softmaxes))
        # Where ptxas gives up on overlapping them, it waits after each one.
        products, waits = (len(re.findall(word, BINARIES[-1].asm["sass"])) for word in ("HGMMA", "WARPGROUP.DEPBAR"))
        assert 0 < 4 * waits <= products, (waits, products)
    print(*(binary.name for binary in BINARIES))


if __name__ == "__main__":
    main()
