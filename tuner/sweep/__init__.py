"""Decides what to run for one shape. Start at `sweep`."""
