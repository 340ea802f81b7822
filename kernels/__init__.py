"""Built-in Triton kernels, a sub-package per family."""
