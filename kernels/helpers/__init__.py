"""Functions to call inside Triton kernels, with the parameters of their namesakes in TorchInductor."""

from tiletune.kernels.helpers.arithmetic import exp, is_floating, maximum, minimum, promote_to_tensor
from tiletune.kernels.helpers.reductions import any, max2, min2
from tiletune.kernels.helpers.searching import bucketize_binary_search

__all__ = [
    "any",
    "bucketize_binary_search",
    "exp",
    "is_floating",
    "max2",
    "maximum",
    "min2",
    "minimum",
    "promote_to_tensor",
]
