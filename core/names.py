"""Kernel names. Those of decorated kernels are dotted paths, so a unique ending will do."""

from collections.abc import Collection

from tiletune.core.errors import BadInput, some_of, unknown_kernel


def full_name(name: str, known: Collection[str]) -> str:
    if name in known:
        return name
    matches = sorted(each for each in known if is_called(each, name))
    if len(matches) > 1:
        raise BadInput(f"several kernels end in {name!r}: {some_of(matches)}; give more of the name")
    if not matches:
        raise unknown_kernel(name, known)
    return matches[0]


def short_name(kernel: str, known: Collection[str]) -> str:
    """The shortest ending that `full_name` takes for this kernel."""
    parts = kernel.split(".")
    endings = (".".join(parts[start:]) for start in range(len(parts) - 1, 0, -1))
    others = [each for each in known if each != kernel]
    return next((end for end in endings if end and not any(is_called(each, end) for each in others)), kernel)


def is_called(kernel: str, name: str) -> bool:
    return kernel == name or kernel.endswith(f".{name}")
