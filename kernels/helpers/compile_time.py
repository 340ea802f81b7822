"""What is decided while a kernel compiles."""

import triton
import triton.language as tl

# Read on import, which is when `triton.jit` reads it.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
