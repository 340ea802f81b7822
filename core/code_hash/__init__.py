"""Hashes a function with all that it reaches. Start at `digest`."""
