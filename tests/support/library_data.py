"""Made-up results of a library's decorated kernels. They are not measurements."""

import dataclasses

from tests.support.records import BUILD, H200, RUN, timed
from tiletune.core.axes import Axis
from tiletune.core.kernel_spec import KernelSpec
from tiletune.core.records import AGAINST_DEFAULT, Finals, Problem

DTYPES = (Axis("dtype", "dtype"), Axis("dtypes", "text", default="same"))
UP = KernelSpec("liger_kernel.ops.fused_moe_kernels._fused_up_proj_swiglu_kernel", (Axis("K", "any"), *DTYPES))
LONG = KernelSpec(
    "a_library.with_a_deep_tree." * 5 + "x" * 54 + ".fwd_kernel",
    (Axis("K", "any"), Axis("tokens", ranged=True, bucketed=True), *DTYPES),
)
BARE = KernelSpec("fla.ops.gla.fwd_kernel", DTYPES)
# In the order that the dashboard lists them.
KEYS = (-3, 0, 1e-120, 0.5, True, 2.0, 9, 10, 1e16, 10**40 + 1, "=a b", "inf", "none")
MIXED = "bias:none/index:int32"
FIRST = {"BLOCK": 32, "MODE": None, "num_warps": 4}


def passed(config, time_us, check=f"{AGAINST_DEFAULT}abc"):
    return dataclasses.replace(timed(config, time_us, time_us, time_us), check=check)


def config_of(number):
    return {"BLOCK": 64 + number, "MODE": None, "num_warps": 4, "maxnreg": 128}


def problem_of(spec, build=BUILD, **axes):
    return Problem(spec.name, spec.shape({"dtype": "bfloat16", **axes}), H200, build)


def tune(store, problem, config, time_us=2.0, run=RUN, **check):
    finals = Finals((passed(config, time_us, **check), passed(FIRST, 2 * time_us, **check)), FIRST)
    return store.add_finals(problem, run, finals)


def add_library(store):
    """Only `BARE` has a reference. `LONG` is slower in its newer build."""
    store.register(H200, [UP, LONG, BARE])
    for number, key in reversed(list(enumerate(KEYS))):
        tune(store, problem_of(UP, K=key), config_of(number))
    tune(store, problem_of(UP, K="none", dtypes=MIXED), FIRST | {"MODE": "tf32"})
    for triton, time_us in (("3.6.0", 2.0), ("3.9.0", 4.0)):
        build = dataclasses.replace(BUILD, triton=triton)
        for key, tokens in ((64, 100), (64, 1000), ("none", 100)):
            tune(store, problem_of(LONG, build, K=key, tokens=tokens, dtypes=MIXED), config_of(tokens), time_us)
    tune(store, problem_of(BARE), config_of(0), check="abc")
