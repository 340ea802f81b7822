"""Compiles in parallel, without opening a GPU. Start at `pool`."""
