"""What is installed, and whether Triton interprets. Importing it imports neither torch nor Triton."""

import importlib.util
import os
import sys


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def missing_library() -> str | None:
    """Why no kernel can run on this machine, if none can."""
    if importlib.util.find_spec("triton") is None:
        if sys.platform != "linux":
            return "Triton has wheels for Linux only, so kernels cannot run here; tune on a Linux machine"
        return "Triton is not installed, so kernels cannot run here; run `pip install triton`"
    if importlib.util.find_spec("torch") is None:
        return "torch is not installed, so kernels cannot run here; run `pip install torch`"
    return None


def interpreter_fault() -> str | None:
    """Why the interpreter cannot run every kernel with the installed libraries, if it cannot."""
    from importlib.metadata import version

    triton, numpy = (tuple(map(int, version(name).split(".")[:2])) for name in ("triton", "numpy"))
    if triton < (3, 7) and numpy >= (2, 4):
        return "Triton 3.6's interpreter cannot run loops under numpy 2.4 or later; run `pip install 'numpy<2.4'`"
    return None
