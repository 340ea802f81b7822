"""Turns a kernel's shapes into tasks, and refuses those that cannot be tuned on this machine."""

from tiletune.client.kernel import Kernel
from tiletune.client.registry import find_kernel
from tiletune.client.tunable import Tunable
from tiletune.core import grids
from tiletune.core.devices import INTERPRETER
from tiletune.core.errors import BadInput
from tiletune.core.tasks import Recorded, SearchOptions, TuningTask
from tiletune.core.values import Shape
from tiletune.tuner.measure.interpreter_limits import INTERPRETER_BYTES, INTERPRETER_FLOPS
from tiletune.tuner.measure.machine import Machine
from tiletune.tuner.search import check_strategy


def suite_shapes(kernel: Kernel, suite: str) -> list[Shape]:
    return [kernel.parse_shape(values) for values in grids.expand(kernel.suites.get(suite, ()))]


def task_for(kernel: Kernel, shape: Shape, options: SearchOptions) -> TuningTask:
    inputs = tuple(kernel.inputs(shape, options.seed))
    return TuningTask(kernel.spec, shape, kernel.build, kernel.check_hash, options, inputs)


def check_fits(task: TuningTask, machine: Machine) -> None:
    """Raises `BadInput` before anything is allocated."""
    if task.options.strategy is not None:
        check_strategy(task.options.strategy)
    if isinstance(inputs := task.inputs[0], Recorded):
        _check_same_setup(task, inputs, machine)
    elif isinstance(kernel := find_kernel(task.spec.name), Tunable):
        _check_size(str(inputs), *kernel.traffic(task.shape), machine)


def _check_same_setup(task: TuningTask, inputs: Recorded, machine: Machine) -> None:
    name = task.spec.name
    if inputs.device != machine.device:
        raise BadInput(f"{name} was launched on {inputs.device.name}, not {machine.device.name}; choose it with --gpu")
    if task.build.triton != machine.triton:
        raise BadInput(
            f"{name} was launched with Triton {task.build.triton}, and this command has {machine.triton}; run the "
            "tiletune of the program's environment"
        )


def _check_size(subject: str, size: float, flops: float, machine: Machine) -> None:
    if machine.device == INTERPRETER and (size > INTERPRETER_BYTES or flops > INTERPRETER_FLOPS):
        raise BadInput(f"{subject} is too big for Triton's interpreter; tune it on a GPU, or tune a smaller shape")
    if 2 * size > machine.memory:
        raise BadInput(
            f"{subject} is too big for {machine.device.name}: tuning it takes at least {2 * size / 2**30:,.0f} GiB, "
            f"and the GPU has {machine.memory / 2**30:,.0f} GiB; tune a smaller shape"
        )
