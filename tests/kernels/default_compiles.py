"""Compiles what an untuned launch takes on GPUs that are not here, and prints the kernels that Triton would refuse.

With `--quick`, one shape stands for each algorithm, and a compile ends as soon as its shared memory is known.
SwiGLU's goes on, as it is short, and its fp8 conversions differ from card to card only in the later stages.
"""

import contextlib
import json
import sys
from unittest import mock

import torch
import triton

from tiletune.client.fallbacks import untuned_order
from tiletune.client.registry import load_kernels
from tiletune.compat import direct_launch, early_look, sole_launch
from tiletune.compat.compiler import aim_at
from tiletune.compat.dry_runs import Target
from tiletune.core.devices import Device
from tiletune.kernels.moe import grouped

# The shared memory that one program may have.
CARDS = {
    "sm_80": (Target("cuda", 80, 32), 166_912),
    "sm_89": (Target("cuda", 89, 32), 101_376),
    "sm_90": (Target("cuda", 90, 32), 232_448),
    "sm_100": (Target("cuda", 100, 32), 232_448),
    "sm_120": (Target("cuda", 120, 32), 101_376),
    "gfx942": (Target("hip", "gfx942", 64), 65_536),
}
WITHOUT_FP8 = ("sm_80", "gfx942")
TENSOR_MEMORY_COLUMNS = 512

PRODUCT = {"m": 256, "n": 256, "k": 256, "density": 0.5, "dtype": "bfloat16"}
SEQUENCES = {"batch": 2, "heads": 2, "seqlen": 256, "headdim": 128, "causal": True, "dtype": "bfloat16"}
LAYER = {"hidden": 512, "width": 768, "experts": 2, "topk": 2, "dtype": "bfloat16"}
# Each family's largest tiles, and those that some compiler has refused.
QUICK = [
    ("swiglu", {"rows": 128, "width": 5760, "dtype": "float8_e4m3fn", "tracked": True}),
    ("routing", {"tokens": 16, "experts": 64, "topk": 2, "dtype": "bfloat16"}),
    ("blocksparse", PRODUCT | {"mode": "dsd", "block": 16}),
    ("blocksparse", PRODUCT | {"mode": "sdd", "block": 128}),
    ("attention", SEQUENCES),
    ("moe", LAYER | {"tokens": 128}),
]
OTHERS = [
    ("swiglu", {"rows": 4096, "width": 384, "dtype": "bfloat16", "form": "silu"}),
    *(("routing", {"tokens": tokens, "experts": 256, "topk": 8, "dtype": "float16"}) for tokens in (128, 16384)),
    *(("blocksparse", PRODUCT | {"mode": "dds", "block": block}) for block in (32, 64, 128)),
    *(("blocksparse", PRODUCT | {"mode": mode, "block": 16, "density": 0.05}) for mode in ("sdd", "dsd")),
    *(
        ("blocksparse", PRODUCT | {"mode": mode, "block": 128, "dtype": "float32", "tf32": True})
        for mode in ("sdd", "dsd")
    ),
    ("blocksparse", PRODUCT | {"mode": "sdd", "block": 32}),
    ("attention", SEQUENCES | {"causal": False}),
    ("attention", SEQUENCES | {"seqlen": 64, "headdim": 64, "group": 2}),
    ("attention", SEQUENCES | {"lengths": "packed", "block": 128}),
    ("attention", SEQUENCES | {"lengths": "padded", "headdim": 64, "block": 16}),
    *(("moe", LAYER | {"tokens": tokens, "width": 256}) for tokens in (1, 4, 8, 32, 64)),
    ("moe", LAYER | {"tokens": 8192, "width": 1088}),
    ("moe", LAYER | {"tokens": 64, "dtype": "float32"}),
    *(("moe", LAYER | {"tokens": n, "weights": each}) for n in (1, 4, 8, 32, 256) for each in ("fp8_block", "mxfp4")),
    ("moe", LAYER | {"tokens": 1, "weights": "mxfp4", "dtype": "float16"}),
]


def refusals(arch, shapes, is_quick):
    """The first config of an untuned launch must do, as a refusal costs a compile and fills the log."""
    target, shared_memory = CARDS[arch]
    aim_at(target)
    direct_launch.launcher_for.cache_clear()
    sole_launch.sole_launcher_for.cache_clear()
    run, needs = triton.JITFunction.run, []

    def compile_only(function, *arguments, **options):
        try:
            with ended_early(target) if is_quick and name != "swiglu" else contextlib.nullcontext():
                metadata = run(function, *arguments, **options | {"warmup": True}).metadata
            assert (getattr(metadata, "tmem_size", 0) or 0) <= TENSOR_MEMORY_COLUMNS
            needs.append(metadata.shared)
        except early_look.TooLarge as ending:
            needs.append(ending.shared_memory)

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(grouped, "_WITHOUT_A_GPU", (100, shared_memory)),
    ):
        for each in vars(grouped).values():
            getattr(each, "cache_clear", tuple)()
        for name, axes in shapes:
            if axes.get("weights") == "fp8_block" and arch in WITHOUT_FP8:
                continue
            shape, refusal = (tunable := load_kernels()[name]).spec.shape(axes), None
            config = untuned_order(tunable, shape, Device("a card", arch, shared_memory=shared_memory), None)[1][0]
            needs.clear()
            try:
                tunable.launch(config, *tunable.make_inputs(shape, torch.device("cpu")))
                if max(needs) > shared_memory:
                    refusal = f"it needs {max(needs)} bytes of shared memory"
            except Exception as error:
                refusal = repr(error)
            yield {"arch": arch, "kernel": name, "axes": axes, "config": config, "refusal": refusal}


def ended_early(target):
    if target.backend == "cuda":
        return early_look.limited_to(-1, target)
    from triton._C.libtriton import amd
    from triton.backends.amd.compiler import HIPBackend

    make_llir, allocate = HIPBackend.make_llir, amd.passes.ttgpuir.add_allocate_shared_memory

    def until_allocated(module, *rest):
        def allocate_and_end(passes, *arguments):
            allocate(passes, *arguments)
            passes.run(module, "early_look")
            raise early_look.TooLarge(module.get_int_attr("ttg.shared"))

        with mock.patch.object(amd.passes.ttgpuir, "add_allocate_shared_memory", allocate_and_end):
            make_llir(module, *rest)

    return mock.patch.object(HIPBackend, "make_llir", staticmethod(until_allocated))


if __name__ == "__main__":
    is_quick = "--quick" in sys.argv
    archs, shapes = [word for word in sys.argv[1:] if word != "--quick"], QUICK if is_quick else QUICK + OTHERS
    print(json.dumps([entry for arch in archs for entry in refusals(arch, shapes, is_quick)]))
