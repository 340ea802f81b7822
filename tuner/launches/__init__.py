"""Tunes decorated kernels: records a launch of the user's code, and replays it alone with each config."""
