"""What is installed, and whether Triton interprets. Importing it imports neither torch nor Triton."""

import importlib.util
import os
import re
import sys
from pathlib import Path

OLDEST = {"triton": (3, 6), "torch": (2, 11)}
_VERSION_FILES = {"triton": "__init__.py", "torch": "version.py"}


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def installed_version(library: str) -> str | None:
    """The version of `torch` or `triton` that an import would give, or None if there is none.

    It is read from the source, as the distribution may have another name, such as `triton-rocm`.
    """
    spec = importlib.util.find_spec(library)
    if spec is None or spec.origin is None:  # A folder that merely has its name has no origin.
        return None
    source = Path(spec.origin).with_name(_VERSION_FILES[library]).read_text(encoding="utf-8")
    found = re.search(r"^__version__\b.*?['\"](\d+\.\d+.*?)['\"]", source, re.MULTILINE)
    return found[1] if found else "unknown"


def missing_library() -> str | None:
    """Why no kernel can run on this machine, if none can."""
    for library, name in (("triton", "Triton"), ("torch", "torch")):
        version, oldest = installed_version(library), ".".join(map(str, OLDEST[library]))
        if version is None and library == "triton" and sys.platform != "linux":
            return "Triton has wheels for Linux only, so kernels cannot run here; tune on a Linux machine"
        if version is None:
            return f"{name} is not installed, so kernels cannot run here; run `pip install {library}`"
        if _is_before(version, OLDEST[library]):
            return f"{name} {version} is too old, so kernels cannot run here; install {name} {oldest} or later"
    return None


def require_libraries() -> None:
    """Raises an `ImportError` that says what to install, unless torch and Triton are both usable."""
    if reason := missing_library():
        raise ImportError(f"tiletune: {reason}")


def interpreter_fault() -> str | None:
    """Why the interpreter cannot run every kernel with the installed libraries, if it cannot."""
    from importlib.metadata import version

    if _is_before(installed_version("triton"), (3, 7)) and not _is_before(version("numpy"), (2, 4)):
        return "Triton 3.6's interpreter cannot run loops under numpy 2.4 or later; run `pip install 'numpy<2.4'`"
    return None


def _is_before(version: str | None, release: tuple[int, int]) -> bool:
    numbers = re.match(r"(\d+)\.(\d+)", version or "")
    return numbers is not None and (int(numbers[1]), int(numbers[2])) < release
