"""Kernels under `autotune`. Only `kernel` and `tracing` import triton or torch on import."""
