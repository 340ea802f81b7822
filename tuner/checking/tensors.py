"""Tensors nested in tuples, lists, dicts and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch


def leaves(value: Any, path: str = "result") -> dict[str, Any]:
    """Everything that is not such a container, by its path."""
    children: list[tuple[str, Any]]
    if _is_record(value):
        children = [(f"{path}.{field.name}", getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif isinstance(value, Mapping):
        children = [(f"{path}[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, tuple | list):
        children = [(f"{path}[{index}]", item) for index, item in enumerate(value)]
    else:
        return {path: value}
    return {name: leaf for child_path, child in children for name, leaf in leaves(child, child_path).items()}


def tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value).values() if isinstance(leaf, torch.Tensor)]


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """The same structure with each tensor changed. A part that holds no tensor is shared."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if not tensors(value):
        return value
    if isinstance(value, Mapping):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [map_tensors(change, item) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    record = copy.copy(value)
    for field in dataclasses.fields(value):
        object.__setattr__(record, field.name, map_tensors(change, getattr(value, field.name)))
    return record


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)
