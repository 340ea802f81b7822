"""Tile schedulers: the order in which a kernel's programs take their work."""

from tiletune.core.spaces.schedules import KINDS
from tiletune.kernels.schedulers.items import count_items, work_item
from tiletune.kernels.schedulers.schedule import Schedule, make_schedule
from tiletune.kernels.schedulers.tracing import trace

__all__ = ["KINDS", "Schedule", "count_items", "make_schedule", "trace", "work_item"]
