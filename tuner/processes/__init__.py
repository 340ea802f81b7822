"""Child processes, in which a crash costs one call. Start at `child`."""
