"""Triton's `Config` objects, and the plain data by which results name them."""

import hashlib
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tiletune.client.autotuning.functions import digest_of, functions_in
from tiletune.core import grids
from tiletune.core.errors import BadInput
from tiletune.core.values import LONGEST_TEXT, Config, Scalar

_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "pre_hook")


def triton_configs(given: Any) -> list[Any]:
    """`given` is a grid of values, or a list of `Config`s and grids."""
    import triton

    # The very list, as with Triton: its owner may edit it later.
    if isinstance(given, list) and all(isinstance(each, triton.Config) for each in given):
        return given
    configs = []
    for each in [given] if isinstance(given, Mapping) else given or ():
        if isinstance(each, triton.Config):
            configs.append(each)
        elif isinstance(each, Mapping):
            for name, values in each.items():
                if isinstance(values, str) or not isinstance(values, Sequence) or not values:
                    raise BadInput(f"parameter {name!r} of a search space needs a list of values, not {values!r:.60}")
            configs += map(config_of, grids.expand([each]))
        else:
            raise BadInput(f"`configs` must hold triton.Config objects or dicts of lists, not {each!r:.60}")
    return configs


def named_config(default: Any, configs: Sequence[Any]) -> Any:
    """The first of `configs` that has the values of `default`, so that it keeps its hook; else a new one."""
    import triton

    if not isinstance(default, Mapping | triton.Config):
        raise BadInput(f"`default` must be a triton.Config or a dict, not {default!r:.60}")
    wanted = default if isinstance(default, Mapping) else default.all_kwargs()
    for config in configs:
        if wanted.items() <= config.all_kwargs().items():
            return config
    return config_of(default) if isinstance(default, Mapping) else default


def values_of(config: Any, without: Collection[str] = ()) -> Config:
    values = {name: _with_code(value) for name, value in config.all_kwargs().items() if name not in without}
    if values.get("num_ctas") == 1:
        del values["num_ctas"]
    return values


def as_scalar(value: Any) -> Scalar:
    """Itself if JSON can hold it, else text that is the same in every process."""
    kind = type(value)
    if value is None or kind is int or kind is bool or (kind is float and math.isfinite(value)):
        return value  # type: ignore[no-any-return]
    if kind.__name__ == "constexpr":
        return as_scalar(value.value)
    if kind.__module__ == "numpy" and not value.shape:
        return as_scalar(value.item())
    if hasattr(value, "data_ptr"):
        # Its values could be read only by waiting for the GPU.
        return shortened(f"tensor({'x'.join(map(str, getattr(value, 'shape', ())))})")
    if isinstance(value, tuple | list):
        return shortened("(" + "/".join(str(as_scalar(each)) for each in value) + ")")
    function = getattr(value, "fn", value)
    return shortened(getattr(function, "__qualname__", None) or str(value))


def shortened(text: str) -> str:
    if len(text) <= LONGEST_TEXT and text.isprintable() and text == text.strip() != "":
        return text
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
    return f"{digest}~{ascii(text)[1:-1].strip()[-(LONGEST_TEXT - 20) :]}"


def _with_code(value: Any) -> Scalar:
    digests = [digest_of(function) for _, function in functions_in("", value)]
    return shortened(f"{as_scalar(value)}:{'/'.join(digests)}") if digests else as_scalar(value)


def config_of(values: Mapping[str, Any]) -> Any:
    import triton

    parameters = {name: value for name, value in values.items() if name not in _OPTIONS}
    return triton.Config(parameters, **{name: values[name] for name in _OPTIONS if name in values})
