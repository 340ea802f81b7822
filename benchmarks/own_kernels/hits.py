"""One launch with one config, three ways: bare, through `triton.autotune` and through tiletune's `autotune`."""

import timeit
from collections.abc import Sequence
from typing import Any

import triton

from tiletune.client import autotune, refresh
from tiletune.client.device import probe
from tiletune.client.winners import disk_cache
from tiletune.core import snapshots
from tiletune.core.records import Problem, Winner, now


def launch_timers(
    kernel: Any, configs: Sequence[Any], key: list[str], grid: Any, arguments: Sequence[Any]
) -> dict[str, timeit.Timer]:
    """Both autotuners are made to choose the last config, which is not tiletune's default."""
    config, times = configs[-1], iter(range(len(configs), 0, -1))
    theirs = triton.autotune(list(configs), key, do_bench=lambda call, quantiles: [next(times)] * 3)(kernel)
    ours = autotune(configs, key)(kernel)
    declared = ours.declaration
    shape = declared.shape_of(dict(zip(kernel.arg_names, arguments, strict=False)))
    winner = Winner(Problem(declared.name, shape, probe(), declared.build), declared.values_of(config), 1, 1, 0, now())
    disk_cache.write(probe(), declared.name, snapshots.encode(snapshots.Snapshot([declared.spec], [winner])))
    refresh()

    # Spelled out as a program would, as a wrapper or a `**` would be work that a bare launch does not do.
    scope = {f"argument{index}": value for index, value in enumerate(arguments)}
    values = config.kwargs | {"num_warps": config.num_warps, "num_stages": config.num_stages}
    passed, chosen = ", ".join(scope), ", ".join(f"{name}={value!r}" for name, value in values.items())
    scope |= {"kernel": kernel, "theirs": theirs, "ours": ours, "grid": grid}
    statements = {
        "bare": f"kernel[grid]({passed}, {chosen})",
        "triton.autotune": f"theirs[grid]({passed})",
        "autotune": f"ours[grid]({passed})",
    }
    timers = {name: timeit.Timer(statement, globals=scope) for name, statement in statements.items()}
    for timer in timers.values():
        timer.timeit(2)
    assert ours.best_config is config and theirs.best_config is config
    return timers
