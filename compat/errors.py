"""Tells Triton's refusal of a config, which comes before anything is launched, from other errors."""

import traceback


def is_refusal(error: Exception) -> bool:
    from triton.compiler.errors import CompilationError
    from triton.runtime.errors import InterpreterError, OutOfResources, PTXASError

    if isinstance(error, InterpreterError):
        return _would_not_compile(error)
    # A compiler pass that fails has no exception type of its own.
    return isinstance(error, CompilationError | OutOfResources | PTXASError) or "PassManager::run failed" in str(error)


def _would_not_compile(error: BaseException) -> bool:
    """The interpreter meets the compiler's checks only as it runs the first program."""
    while error.__cause__ is not None:
        error = error.__cause__
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = frame.f_globals.get("__name__", "")
    return frame.f_code.co_name == "_new_static_assert" or module in ("triton.language.semantic", "triton._utils")


def is_too_large(error: Exception) -> bool:
    """Whether the binary needs more shared memory, registers or threads than the device has."""
    from triton.runtime.errors import OutOfResources

    return isinstance(error, OutOfResources)
