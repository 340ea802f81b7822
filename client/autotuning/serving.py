"""The order in which a launch tries its configs: winners by the lookup rule, then defaults."""

import shlex
import sys
from collections.abc import Iterator

from tiletune.client import hooks, runtime
from tiletune.client.autotuning.launch import AllowedConfig, Launch
from tiletune.client.device import probe
from tiletune.client.notices import warn
from tiletune.core.values import Config, canonical, describe

_warned: set[str] = set()


class Candidates:
    """A caller that goes on to the next one first says why, if Triton refused the last."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._choices = launch, runtime.settled
        self._refused: list[Config] = []
        self.is_winner = False
        """Of the last one."""

    def __iter__(self) -> Iterator[AllowedConfig]:
        launch, kernel, device = self._launch, self._launch.kernel, probe()
        if len(launch.survivors) == 1 and not self._choices.has_faults(kernel, device):
            yield launch.survivors[0]
            return
        untried = {canonical(each.values): each for each in reversed(launch.survivors)}
        while len(launch.survivors) > 1 and (winner := self._next_winner(untried)):
            self.is_winner = True
            yield winner
        self.is_winner = False
        fallbacks = self._choices.fallbacks(kernel, launch.shape, device, [e.values for e in launch.ordered.values()])
        if len(launch.survivors) > 1:
            self._warn_once("has no winner", "so it launches a default config, which may be slow")
        yield from (launch.ordered[canonical(each)] for each in fallbacks if each not in self._refused)

    def refuse(self, survivor: AllowedConfig, reason: object) -> None:
        launch = self._launch
        self._refused.append(survivor.values)
        if self.is_winner:
            warn(f"tiletune skips {survivor.values} for {launch.kernel.name}: {reason}")
        if len(launch.survivors) > 1:
            self._choices.refuse(launch.kernel, launch.shape, probe(), survivor.values, str(reason) or repr(reason))

    def _next_winner(self, untried: dict[str, AllowedConfig]) -> AllowedConfig | None:
        kernel, allowed = self._launch.kernel, [each.values for each in untried.values()]
        if (winner := runtime.choose(self._choices, kernel, self._launch.shape, probe(), allowed).winner) is None:
            return None
        if winner.problem.build != kernel.build:
            self._warn_once("has a winner only from another Triton", "which may be slow now")
        return untried.pop(canonical(winner.config), None)

    def _warn_once(self, lack: str, effect: str) -> None:
        kernel, is_being_tuned = self._launch.kernel, hooks.observer is not None
        if kernel.name not in _warned and not is_being_tuned and not self._choices.can_be_tuned(kernel, probe()):
            _warned.add(kernel.name)
            subject = f"{kernel.name} {describe(kernel.spec.brief(self._launch.shape))}"
            message = (
                f"tiletune {lack} for {subject}, {effect}; tune it with `tiletune tune --run -- {_this_program()}`"
            )
            warn(message)


def _this_program() -> str:
    """Without the program's own arguments, which may be secret."""
    words = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if not words or "-c" in words or not any(sys.argv[:1]):
        return "YOUR_PROGRAM"
    return shlex.join(["python", *words]) + (" ..." if len(sys.argv) > 1 else "")
