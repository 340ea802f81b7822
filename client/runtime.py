"""Launches declared kernels with their served configs. A launch never measures or synchronises."""

import dataclasses
import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tiletune.client import misses, sources
from tiletune.client.declaration import Tunable
from tiletune.client.probe import gpu_count, probe
from tiletune.client.registry import find_kernel
from tiletune.core.device import Device
from tiletune.core.errors import BadInput
from tiletune.core.jobs import Miss
from tiletune.core.lookup import Answer, Catalog, Match
from tiletune.core.values import Config, Shape, canonical, describe

if TYPE_CHECKING:
    import torch

_MOST_REMEMBERED_SHAPES = 16384


class _Memory:
    """What this process has settled on. Threads may race to fill an entry; `setdefault` makes them agree."""

    def __init__(self) -> None:
        self.loaded: dict[tuple[Device, str | None], sources.Loaded] = {}
        self.catalogs: dict[tuple[Tunable, Device, str | None], Catalog] = {}
        self.by_bucket: dict[tuple[Tunable, Device, str], Sequence[Answer]] = {}
        self.by_shape: dict[tuple[Any, ...], Answer] = {}
        self.refused: set[tuple[Any, ...]] = set()


_memory = _Memory()


def refresh() -> None:
    """Makes later launches load the winners again. Captured graphs keep their configs."""
    global _memory
    _memory = _Memory()
    misses.forget()


def resolve(kernel: str, **axes: object) -> Answer:
    """The config that this process launches for a shape on the current device, and where it comes from."""
    tunable = find_kernel(kernel)
    answer = _choose(_memory, tunable, tunable.spec.shape(axes), probe())
    return dataclasses.replace(answer, config=dict(answer.config or {}))


def launch(tunable: Tunable, shape: Shape, device: "torch.device", config: Config | None, *inputs: Any) -> Any:
    """Runs `tunable.launch` with `config` if there is one, else with the best config that Triton accepts."""
    if config is not None:
        if not tunable.allows(config, shape):
            raise BadInput(
                f"{config} is not a config of {tunable.name} for {describe(shape)}; `tiletune kernels` lists the space"
            )
        return tunable.launch(config, *inputs)
    memory, key = _memory, (tunable, device, *shape.values())
    while True:
        answer = memory.by_shape.get(key)
        if answer is None:
            if len(memory.by_shape) >= _MOST_REMEMBERED_SHAPES:
                memory.by_shape.clear()
            answer = memory.by_shape[key] = _choose(memory, tunable, shape, probe(device.index))
        try:
            return tunable.launch(answer.config, *inputs)
        except Exception as error:
            if answer.match is Match.DEFAULT or not _is_refusal(error):
                raise
            warnings.warn(f"tiletune skips {answer.config} for {tunable.name}: {error}", stacklevel=3)
            memory.refused.add((*_bucket_key(tunable, shape, probe(device.index)), canonical(answer.config)))
            memory.by_shape.pop(key, None)


def _choose(memory: _Memory, tunable: Tunable, shape: Shape, device: Device) -> Answer:
    key, build = _bucket_key(tunable, shape, device), tunable.build
    if key not in memory.by_bucket:
        catalog = _catalog(memory, tunable, device)
        memory.by_bucket.setdefault(
            key, list(catalog.candidates(tunable.name, shape, device, build.triton, build.source))
        )
    candidates = memory.by_bucket[key]
    for answer in candidates:
        config = answer.config
        if config is not None and tunable.allows(config, shape) and (*key, canonical(config)) not in memory.refused:
            break
    else:
        answer = Answer(tunable.name, Match.DEFAULT, tunable.default(shape))
    if answer.match is not Match.EXACT:
        miss = Miss(tunable.name, device.name, dict(shape), build, unusable=candidates[0].match is Match.EXACT)
        misses.report(os.environ.get("TILETUNE_URL"), key[2], miss)
    return answer


def _bucket_key(tunable: Tunable, shape: Shape, device: Device) -> tuple[Tunable, Device, str]:
    return tunable, device, canonical(tunable.spec.bucket(shape))


def _catalog(memory: _Memory, tunable: Tunable, device: Device) -> Catalog:
    url = os.environ.get("TILETUNE_URL") or None
    if (device, url) not in memory.loaded and _is_capturing():
        url = None
    if (device, url) not in memory.loaded:
        memory.loaded.setdefault((device, url), sources.load(device, url))
    if (tunable, device, url) not in memory.catalogs:
        memory.catalogs.setdefault((tunable, device, url), memory.loaded[device, url].catalog(tunable.spec))
    return memory.catalogs[tunable, device, url]


def _is_capturing() -> bool:
    import torch

    return gpu_count() > 0 and torch.cuda.is_current_stream_capturing()


def _is_refusal(error: Exception) -> bool:
    from triton.compiler.errors import CompilationError
    from triton.runtime.errors import OutOfResources, PTXASError

    return isinstance(error, CompilationError | OutOfResources | PTXASError)
