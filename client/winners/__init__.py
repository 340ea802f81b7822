"""Loads a device's winners into a program, and reports its misses. Start at `device_winners`."""
