"""Checks and times configs in the measuring process. Start at `runner`, the parent's side."""
