"""A clock for Triton's interpreter that counts programs, so that which config wins never depends on the machine's load.

It starts on import. Named among the modules of kernels, it reaches the tuner's measuring process.
"""

from triton.runtime import interpreter

from tiletune.tuner.measure import timing

SECONDS_PER_PROGRAM = 1e-4

_set_index = interpreter.InterpreterBuilder.set_grid_idx
_programs = 0


def _begin_program(*arguments):
    global _programs
    _programs += 1
    _set_index(*arguments)


interpreter.InterpreterBuilder.set_grid_idx = _begin_program
timing.host_seconds = lambda: _programs * SECONDS_PER_PROGRAM
