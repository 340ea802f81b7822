"""Calls of a kernel's `run` with every argument spelled out, which Python makes without building a dict."""

import functools
import keyword
from collections.abc import Callable, Mapping
from typing import Any

Call = Callable[[Any, Any, tuple[Any, ...]], Any]


def call_with(options: Mapping[str, Any], count: int) -> Call:
    """A function of `(kernel, grid, args)` that does `kernel.run(*args, grid=grid, **options)`.

    It is quickest for `count` arguments.
    """
    names = tuple(options)
    if not all(name.isascii() and name.isidentifier() and not keyword.iskeyword(name) for name in names):
        return lambda kernel, grid, args: kernel.run(*args, grid=grid, **options)
    return _factory(names, count)(*options.values())


@functools.lru_cache(1024)
def _factory(names: tuple[str, ...], count: int) -> Callable[..., Call]:
    positional = "".join(f"a{index}, " for index in range(count))
    values = ", ".join(f"v{index}" for index in range(len(names)))
    named = "".join(f", {name}=v{index}" for index, name in enumerate(names))
    source = f"""
def factory({values}):
    def call(kernel, grid, args):
        if len(args) != {count}:
            return kernel.run(*args, grid=grid{named})
        ({positional}) = args
        return kernel.run({positional}grid=grid{named})
    return call
"""
    exec(source, scope := dict[str, Any]())
    return scope["factory"]  # type: ignore[no-any-return]
