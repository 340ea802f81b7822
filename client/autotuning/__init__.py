"""The `autotune` decorator. Start at `autotuner`, the object that programs launch."""
