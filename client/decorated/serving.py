"""The order in which a launch tries its configs: winners by the lookup rule, then defaults."""

import shlex
import sys
from collections.abc import Iterator

from tiletune.client import runtime, watching
from tiletune.client.decorated.launch import Launch, Survivor
from tiletune.client.notices import warn
from tiletune.client.probe import probe
from tiletune.core.values import describe

_warned: set[str] = set()


class Candidates:
    """A caller that goes on to the next one first says why Triton refused the last."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._choices = launch, runtime.settled
        self._untried = list(launch.survivors)
        self.is_winner = False
        """Of the last one."""

    def __iter__(self) -> Iterator[Survivor]:
        launch, kernel = self._launch, self._launch.kernel
        if len(launch.survivors) == 1:
            yield launch.survivors[0]
            return
        device, allowed = probe(), [each.values for each in launch.survivors]
        while winner := runtime.choose(self._choices, kernel, launch.shape, device, allowed).winner:
            self.is_winner = True
            if winner.problem.build != kernel.build:
                self._warn_once("has a winner only from other code or another Triton", "which may be slow or wrong now")
            yield self._take(launch.survivors[allowed.index(winner.config)])
        self.is_winner = False
        self._warn_once("has no winner", "so it launches a default config, which may be slow")
        refused = self._choices.refused(kernel, launch.shape, device)
        # One that was refused before comes last, as other arguments may have been the cause.
        for each in sorted([*launch.searched, *launch.survivors], key=lambda each: each.values in refused):
            if any(each.values == other.values for other in self._untried):
                yield self._take(each)

    def refuse(self, survivor: Survivor, reason: object) -> None:
        launch = self._launch
        if self.is_winner:
            warn(f"tiletune skips {survivor.values} for {launch.kernel.name}: {reason}")
        if len(launch.survivors) > 1:
            self._choices.refuse(launch.kernel, launch.shape, probe(), survivor.values, str(reason) or repr(reason))

    def _warn_once(self, lack: str, effect: str) -> None:
        kernel, is_being_tuned = self._launch.kernel, watching.observer is not None
        if kernel.name not in _warned and not is_being_tuned and not self._choices.can_be_tuned(kernel, probe()):
            _warned.add(kernel.name)
            subject = f"{kernel.name} {describe(kernel.spec.brief(self._launch.shape))}"
            message = (
                f"tiletune {lack} for {subject}, {effect}; tune it with `tiletune tune --run -- {_this_program()}`"
            )
            warn(message)

    def _take(self, survivor: Survivor) -> Survivor:
        self._untried = [each for each in self._untried if each.values != survivor.values]
        return survivor


def _this_program() -> str:
    """Without the program's own arguments, which may be secret."""
    words = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if not words or "-c" in words or not any(sys.argv[:1]):
        return "YOUR_PROGRAM"
    return shlex.join(["python", *words]) + (" ..." if len(sys.argv) > 1 else "")
