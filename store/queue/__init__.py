"""Jobs, misses, workers and their leases. Start at `queue`."""
