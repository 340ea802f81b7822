"""What the client and the tuner need of a kernel, whether it is a `Tunable` or is decorated with `autotune`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from tiletune.core.errors import BadInput
from tiletune.core.grids import Grid
from tiletune.core.kernel_spec import KernelSpec
from tiletune.core.records import Build, Fault
from tiletune.core.values import Config, Shape

if TYPE_CHECKING:  # A program that only launches has no use for the module, which is slow to import.
    from tiletune.core.tasks import Inputs


class Kernel(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def module(self) -> str:
        """Where it is declared."""

    @property
    def spec(self) -> KernelSpec: ...

    @property
    def build(self) -> Build: ...

    @property
    def check_hash(self) -> str:
        """Changes with the code that judges a config."""

    @property
    def space(self) -> Sequence[Grid]: ...

    @property
    def suites(self) -> Mapping[str, Sequence[Grid]]: ...

    @property
    def has_inputs(self) -> bool:
        """Whether it can be tuned for a shape, without a program that launches it."""

    @property
    def graphs_hold_config(self) -> bool:
        """Whether a graph of torch.compile keeps the config that it was traced with, instead of looking it up."""

    def note_lookup(self, shape: Shape) -> None:
        """Tells a tuner that records this program of a shape, unless it learns that from the launch itself."""

    def parse_shape(self, values: Mapping[str, object]) -> Shape:
        """Raises `BadInput` for a shape that the kernel does not take."""

    def default(self, shape: Shape) -> Config: ...

    def configs(self, shape: Shape) -> list[Config]:
        """Every config for a shape, the default first. With parts, those that differ from it in a single part."""

    def rejection(self, config: Config, shape: Shape) -> str | None:
        """Why this config may not be launched, if it may not."""

    def stands_by(self, fault: Fault) -> bool:
        """Whether the fault was found with today's reference and tolerance."""

    def inputs(self, shape: Shape, seed: int) -> Sequence["Inputs"]:
        """Those to tune a shape on. Raises `BadInput` if only a recorded program can tune it."""

    def shape_probe(self, axes: Mapping[str, object]) -> "Inputs | None":
        """Inputs whose launch shows the axes that are left out. None if `parse_shape` completes them."""

    def launch_example(self, shape: Shape, device: Any) -> None:
        """Launches the served config on inputs of its own."""


def unaligned_shape(kernel: Kernel, shape: Shape) -> Shape:
    """A shape of the same bucket whose varying sizes are odd where the kernel allows it, so that masks matter."""
    twin = dict(shape)
    for axis in kernel.spec.axes:
        if axis.bucketed and axis.kind == "int" and shape[axis.name] % (2 * axis.multiple_of) == 0:
            try:
                smaller = kernel.parse_shape({**twin, axis.name: shape[axis.name] - axis.multiple_of})
            except BadInput:
                continue
            if axis.bucket(smaller[axis.name]) == axis.bucket(shape[axis.name]):
                twin = smaller
    return twin
