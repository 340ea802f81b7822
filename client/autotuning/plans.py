"""What a process remembers of a decorated kernel's launches: a plan for each key, and for each bucket that is settled.

A bucket is settled if the lookup would give all of its sizes the same config. A size that is new then needs none.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tiletune.client.autotuning.launch import Launch
from tiletune.client.candidates import Candidate
from tiletune.client.device import probe
from tiletune.client.resolver import Resolver
from tiletune.client.winners.launch_counter import Count
from tiletune.core.values import Config, tile_sizes


class LastLaunch(NamedTuple):
    config: Any
    is_untuned: bool


Plan = tuple[Any, dict[str, Any], str, tuple[Any, ...], int, dict[str, Any], Count, LastLaunch]
"""A config; its options, their names and values; its position and fields in the list; its count.

Tuples unpack fastest.
"""


@dataclass(frozen=True, slots=True)
class Outcome:
    """A settled bucket's plan, for launches that the pruning leaves with these configs."""

    pruned: list[Any]
    fields: dict[str, Any]
    """Those of the plan's config, which a pruning function may edit."""
    plan: Plan
    reset_with: dict[str, Any] | None
    """All the config's values, if the first launch of a key is reset."""


SettledBucket = tuple[Plan | None, list[Outcome], set[Hashable] | None]
"""The plan, if a new size needs nothing else; the outcomes; and the ranged values that have had their first launch."""


def fields_of(config: Any) -> dict[str, Any]:
    return {**vars(config), "kwargs": dict(config.kwargs)}


def is_settled(launch: Launch, candidate: Candidate, resolver: Resolver) -> bool:
    """Only faults and tiles tell the sizes of a bucket apart, so the configs that the lookup met must have neither."""
    kernel, device = launch.kernel, probe()
    if candidate.failure is not None or not any(axis.bucketed for axis in kernel.spec.axes):
        return False
    winners = [each.winner for each in candidate.rejected] + ([candidate.winner] if candidate.winner else [])
    met = [each.config for each in winners if each.problem.build.source == kernel.build.source]
    tops = [axis.bucket(launch.shape[axis.name]) for axis in kernel.spec.axes if axis.bucketed]
    if any(top // 2 < tile < top for config in met for tile in tile_sizes(config) for top in tops):
        return False
    if not resolver.has_faults(kernel, device):
        return True
    if candidate.winner is None:
        order: list[Config] = launch.untuned_order()
        met += order[: order.index(candidate.config) + 1]
    faults = resolver.winners_for(kernel, launch.shape, device).faults
    return not any(faults.of(kernel.name, config, device, [kernel.build.code]) for config in met)
