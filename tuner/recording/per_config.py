"""Numbers from `best_config` that remember what they would be under each other config.

A launcher may slice a buffer by the number of blocks that its config wrote. With these, the recorder learns that
slice for every config from one launch.
"""

import copy
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from tiletune.client.autotuning.launch import AllowedConfig


class PerConfig:
    by_config: dict[str, Any]
    """By the configs' canonical text."""
    on_branch: Callable[[], None]
    """Called when a comparison would come out otherwise under another config."""
    plain: Any

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.plain), (self.plain,)


class _Int(PerConfig, int):
    __hash__ = int.__hash__


class _Float(PerConfig, float):
    __hash__ = float.__hash__


def with_alternatives(config: Any, allowed: Mapping[str, AllowedConfig], on_branch: Callable[[], None]) -> Any:
    """A copy of the config, whose whole numbers are `PerConfig` where the allowed configs differ."""
    twin = copy.copy(config)
    twin.kwargs = dict(config.kwargs)
    for name, value in config.kwargs.items():
        values = {text: each.config.kwargs.get(name) for text, each in allowed.items()}
        if all(type(each) is int for each in (value, *values.values())):
            twin.kwargs[name] = _number(value, values, on_branch)
    return twin


def _number(value: Any, by_config: dict[str, Any], on_branch: Callable[[], None]) -> Any:
    if all(each == value for each in by_config.values()):
        return value
    if type(value) not in (int, float):
        on_branch()
        return value
    number = _Int(value) if type(value) is int else _Float(value)
    number.plain, number.by_config, number.on_branch = value, by_config, on_branch
    return number


def _following(operation: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(own: PerConfig, *others: Any) -> Any:
        operands = [*others, own] if is_reflected else [own, *others]
        value = operation(*(each.plain if isinstance(each, PerConfig) else each for each in operands))
        if not all(isinstance(each, int | float) for each in others):
            return value
        try:
            by_config = {
                text: operation(*(each.by_config[text] if isinstance(each, PerConfig) else each for each in operands))
                for text in own.by_config
            }
        except (ArithmeticError, KeyError, ValueError):  # Under another config, or with another kernel's number.
            own.on_branch()
            return value
        return _number(value, by_config, own.on_branch)

    return method


for _name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "lshift", "rshift"):
    setattr(PerConfig, f"__{_name}__", _following(getattr(operator, _name)))
    setattr(PerConfig, f"__r{_name}__", _following(getattr(operator, _name), is_reflected=True))
for _name in ("neg", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(PerConfig, f"__{_name}__", _following(getattr(operator, _name)))
for _name in ("ceil", "floor"):
    setattr(PerConfig, f"__{_name}__", _following(getattr(math, _name)))
