"""Trials, faults and winners. Start at `trials`."""
