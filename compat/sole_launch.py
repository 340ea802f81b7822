"""Launches an operation that is one kernel."""

import functools

import torch

from tiletune.compat.direct_launch import HOPPER, Launcher, launcher_for


class SoleLauncher(Launcher):
    """Programmatic dependent launch only delays a kernel that has ordinary ones before and after it."""

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._options = {}


@functools.cache
def sole_launcher_for(device: torch.device) -> Launcher:
    """`device` is the current one, now and at each launch."""
    return SoleLauncher(device.index)


@functools.cache
def capped_launcher_for(device: torch.device, registers: int) -> Launcher:
    """Like `sole_launcher_for`, and from Hopper on a thread gets at most so many registers."""
    launcher = SoleLauncher(device.index)
    if launcher.arch >= HOPPER.value:
        launcher._options["maxnreg"] = registers  # type: ignore[assignment]
    return launcher


def has_warp_groups(device: torch.device) -> bool:
    """Whether the kernels in Gluon can run. They need Hopper, and a Triton whose private parts are known."""
    launcher = launcher_for(device)
    return launcher.arch == HOPPER.value and launcher._is_direct
