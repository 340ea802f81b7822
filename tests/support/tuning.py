"""Runs a tuner on one task."""

from unittest import mock

from tiletune.client import registry
from tiletune.core.tasks import SearchOptions, TaskFailure
from tiletune.tuner.shapes import task_for


def tune(tuner, kernel, shape, options=None):
    """`kernel` may be a changed copy of a registered one."""
    with mock.patch.dict(registry.kernels, {kernel.name: kernel}):
        return result_of(tuner, task_for(kernel, shape, options or SearchOptions()))


def result_of(tuner, task):
    (result,) = tuner.run([task])
    if isinstance(result, TaskFailure):
        raise result.error
    return result
