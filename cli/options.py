"""Arguments that several commands take."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated

import typer

from tiletune.core import typed_numbers
from tiletune.core.errors import BadInput
from tiletune.core.kernel_spec import LOOKUP_PARAMETERS, KernelSpec

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]
Database = Annotated[
    str | None,
    typer.Option(
        "--db",
        metavar="URL",
        help="A SQLite file, or a SQLite or PostgreSQL URL. Default: TILETUNE_DB, else the user's data folder.",
    ),
]
Url = Annotated[
    str | None, typer.Option(help="A service, instead of a database. Default: TILETUNE_URL. Token: TILETUNE_TOKEN.")
]
FleetDevice = Annotated[str | None, typer.Option(metavar="NAME", help="May be left out while only one is known.")]
TritonVersion = Annotated[str | None, typer.Option(metavar="VERSION", help="The build's Triton version.")]
SourceHash = Annotated[str | None, typer.Option(metavar="HASH", help="The build's source hash.")]
Modules = Annotated[
    list[str] | None,
    typer.Option("--kernels", metavar="MODULE", help="A module or Python file that declares more kernels."),
]
TrialSeconds = Annotated[
    float, typer.Option("--trial-seconds", min=0.1, help="Time limit for compiling, and for running, one config.")
]
TRIAL_SECONDS = 120.0


def service_url(url: str | None, db: str | None) -> str | None:
    if url and db:
        raise BadInput("give --url or --db, not both")
    return url or (None if db else os.environ.get("TILETUNE_URL") or None)


def assignments(words: Sequence[str] | None) -> dict[str, str]:
    values: dict[str, str] = {}
    for word in words or ():
        name, equals, value = word.partition("=")
        if not equals:
            raise BadInput(f"cannot read {word!r}; give each axis as AXIS=VALUE, such as rows=128")
        if name in values:
            raise BadInput(f"axis {name!r} is given twice; give it once")
        values[name] = value
    return values


def value_lists(given: Mapping[str, str], spec: KernelSpec) -> dict[str, list[str]]:
    """Splits each AXIS=V,V... at its commas, unless they may be part of one number."""
    lists = {name: text.split(",") for name, text in given.items()}
    for name, values in lists.items():
        if len(values) > 1:
            typed_numbers.check_list(spec.axis(name), given[name])
        for value in values:
            typed_numbers.check_one(spec.axis(name), value)
    return lists


def axes_only(values: dict[str, str]) -> dict[str, str]:
    if misplaced := sorted(LOOKUP_PARAMETERS & values.keys()):
        raise BadInput(f"{misplaced[0]!r} is not an axis; --help lists the options")
    return values
