"""Compares a config's outputs with the expected ones. Start at `output_check`."""
