"""`install`: puts `autotune` in the place of Triton's, for libraries that cannot be edited."""

import dataclasses
import gc
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tiletune.client import hooks
from tiletune.client.autotuning.decorator import autotune
from tiletune.client.autotuning.kernel import AutotuneOptions, default_name
from tiletune.client.notices import log, warn
from tiletune.compat.decorator import replace_autotune
from tiletune.compat.environment import require_libraries
from tiletune.core.errors import BadInput, some_of
from tiletune.core.names import is_called

_options: dict[str, Mapping[str, Any]] = {}
_told: set[str] = set()


def install(options: Mapping[str, Mapping[str, Any]] | None = None) -> list[str]:
    """Makes `triton.autotune` tiletune's. Call it before importing a library.

    Args:
        options: Maps a kernel's name, or its ending, to the arguments that only tiletune's `autotune` has.

    Returns:
        The kernels that still tune themselves. Call it again after the imports to include theirs.

    Raises:
        BadInput: An option is unknown or has a bad value.

    Example:
        `install({"matmul_kernel": {"ranged": ["M"]}})`
    """
    known = [field.name for field in dataclasses.fields(AutotuneOptions)]
    for kernel, given in (options or {}).items():
        if not isinstance(given, Mapping) or not given.keys() <= set(known):
            raise BadInput(f"the options of kernel {kernel!r} must be a dict with some of {', '.join(known)}")
        AutotuneOptions(**given)
    require_libraries()
    _options.update(options or {})
    take_over()
    if hooks.observer is not None:
        hooks.observer.installed()
    left = left_to_triton()
    if new := [name for name in left if name not in _told]:
        _told.update(new)
        warn(
            f"tiletune cannot take over {some_of(new)}: "
            "they were defined before install(), or have an autotuner or wrapper of their own"
        )
    return left


def take_over() -> None:
    replace_autotune(_autotune_if_possible)


def left_to_triton() -> list[str]:
    from tiletune.client.autotuning.autotuner import ServingAutotuner
    from tiletune.compat.autotuner import Autotuner

    kinds = tuple(_with_subclasses(Autotuner))
    autotuners = [each for each in gc.get_referrers(*kinds) if type(each) in kinds and hasattr(each, "base_fn")]
    # torch.compile makes copies of ours.
    ours = {each.base_fn for each in autotuners if isinstance(each, ServingAutotuner)}
    theirs = (each for each in autotuners if each.base_fn not in ours and len(each.configs) > 1)
    return sorted({default_name(each.base_fn) for each in theirs})


def _autotune_if_possible(*args: Any, **kwargs: Any) -> Callable[[Any], Any]:
    from tiletune.compat.autotuner import tritons_autotune

    def decorate(function: Any) -> Any:
        stock = tritons_autotune(*args, **kwargs)
        name = _name_of(function)
        own_options: dict[str, Any] = {
            key: value for each, given in _options.items() if is_called(name, each) for key, value in given.items()
        }
        try:
            kernel = autotune(*args, **(kwargs | own_options))(function)
        except (BadInput, TypeError) as error:
            if own_options:
                raise
            log.debug("tiletune leaves %s to Triton: %s", name, error)
            return stock(function)
        if hooks.observer is not None:
            hooks.observer.taken_over(kernel.declaration)
        return kernel

    return decorate


def _name_of(function: Any) -> str:
    while hasattr(function, "fn"):
        function = function.fn
    return default_name(function)


def _with_subclasses(kind: type[Any]) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)
