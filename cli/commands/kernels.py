"""`tiletune kernels`."""

import dataclasses
from typing import Any

from tiletune.cli import machine, options
from tiletune.cli.output import print_json, print_table, say
from tiletune.compat.environment import missing_library
from tiletune.core import snapshots
from tiletune.core.axes import Axis
from tiletune.core.values import spell


def kernels(modules: options.Modules = None, as_json: options.Json = False) -> None:
    """List the kernels, with their axes, search spaces and suites."""
    details: dict[str, dict[str, Any]] = {}
    if reason := missing_library():
        say(f"Showing only the built-in kernels' axes: {reason}.")
        specs = list(snapshots.shipped().kernels)
    else:
        tunables = machine.load_quietly(modules or []).values()
        specs = [tunable.spec for tunable in tunables]
        for tunable in tunables:
            space = [{name: list(values) for name, values in grid.items()} for grid in tunable.space]
            build = dataclasses.asdict(tunable.build)
            details[tunable.name] = {"space": space, "suites": list(tunable.suites), "build": build}

    if as_json:
        print_json({"items": [{**dataclasses.asdict(spec), **details.get(spec.name, {})} for spec in specs]})
        return
    for spec in specs:
        title = f"{spec.name}: {spec.summary}" if spec.summary else spec.name
        print_table(("axis", "kind", "values", "default"), map(_axis_row, spec.axes), title)
        if spec.name in details:
            for grid in details[spec.name]["space"]:
                print("space:", " ".join(f"{name}={','.join(map(spell, values))}" for name, values in grid.items()))
            print("suites:", ", ".join(details[spec.name]["suites"]) or "none")
        print()


def _axis_row(axis: Axis) -> tuple[str, ...]:
    kind = "ranged, bucketed" if axis.bucketed else "ranged" if axis.ranged else "fixed"
    return axis.name, kind, axis.expectation(), "" if axis.default is None else spell(axis.default)
