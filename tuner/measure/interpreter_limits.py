"""The largest shapes that are tuned in Triton's interpreter, which takes minutes over more."""

INTERPRETER_BYTES = 2**26
INTERPRETER_FLOPS = 2**32
