"""Yardsticks for the dashboard: what a device can move, and multiply, at best. Programs do not call them."""

from tiletune.kernels.ceilings import tuning  # noqa: F401  Importing it registers them.

__all__: list[str] = []
