"""Search strategies. A new one is a module here and a line in `STRATEGIES`."""

import pkgutil

from tiletune.core.errors import BadInput
from tiletune.tuner.search.base import Strategy

# Named by path, so that only the chosen strategy's libraries are imported.
STRATEGIES = {
    "learned": "tiletune.tuner.search.learned:Learned",
    "exhaustive": "tiletune.tuner.search.ordered:Exhaustive",
    "random": "tiletune.tuner.search.ordered:Random",
}
DEFAULT_STRATEGY = "learned"


def check_strategy(name: str) -> None:
    if name not in STRATEGIES:
        raise BadInput(f"unknown strategy {name!r}; choose one of {', '.join(STRATEGIES)}")


def strategy_named(name: str) -> type[Strategy]:
    check_strategy(name)
    strategy: type[Strategy] = pkgutil.resolve_name(STRATEGIES[name])
    return strategy
