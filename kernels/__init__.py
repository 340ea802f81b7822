"""Built-in Triton kernels, a sub-package per family."""

from tiletune.compat.environment import require_libraries

require_libraries()
