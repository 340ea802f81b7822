"""Imported by the tests' fork server where there is no GPU, so that a new measuring process has nothing left to load.

The product cannot do this: its compilers come from the same server, and need a Triton that does not interpret.
"""

import gc

import tiletune.tuner.measure.measurer  # noqa: F401
from tests.support import interpreter
from tiletune.client.registry import load_kernels

interpreter.skip_idle_work()
for kernel in load_kernels().values():
    _ = kernel.build, kernel.check_hash
gc.freeze()
