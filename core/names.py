"""Kernel names. Those of decorated kernels are dotted paths, so a unique ending will do."""

from collections.abc import Collection

from tiletune.core.errors import BadInput, unknown_kernel


def full_name(name: str, known: Collection[str]) -> str:
    if name in known:
        return name
    matches = sorted(each for each in known if is_called(each, name))
    if len(matches) > 1:
        raise BadInput(f"several kernels end in {name!r}: {', '.join(matches)}; give more of the name")
    if not matches:
        raise unknown_kernel(name, known)
    return matches[0]


def is_called(kernel: str, name: str) -> bool:
    return kernel == name or kernel.endswith(f".{name}")
