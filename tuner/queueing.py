"""Queues the shapes of a suite that a worker finds untuned when it starts."""

from collections.abc import Iterable

from tiletune.client.kernel import Kernel
from tiletune.core.backend import Backend
from tiletune.core.devices import INTERPRETER, Device
from tiletune.core.errors import BadInput
from tiletune.core.jobs import INTERPRETER_BUDGET, JobRequest
from tiletune.core.records import Problem
from tiletune.tuner.shapes import suite_shapes


def queue_suite(backend: Backend, device: Device, kernels: Iterable[Kernel], suite: str) -> None:
    """Submits a job per shape, so that suites which overlap share jobs. Raises `BadInput` for an unknown suite."""
    requests = [(kernel, shape) for kernel in kernels for shape in suite_shapes(kernel, suite)]
    if not requests:
        raise BadInput(f"unknown suite {suite!r}; `tiletune kernels` lists the suites")
    budget = INTERPRETER_BUDGET if device == INTERPRETER else None
    for kernel, shape in requests:
        known = backend.history(Problem(kernel.name, shape, device, kernel.build))
        # Another job would measure nothing, and put the winner of these finals in the place of a newer one.
        if not known.finals or known.incumbent is None:
            backend.submit(JobRequest(kernel.name, device.name, [shape], budget))
