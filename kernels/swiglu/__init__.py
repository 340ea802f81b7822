"""SwiGLU over interleaved gate and linear columns."""

from tiletune.kernels.swiglu.operator import swiglu
from tiletune.kernels.swiglu.precision import PrecisionConfig
from tiletune.kernels.swiglu.reference import swiglu_torch

__all__ = ["PrecisionConfig", "swiglu", "swiglu_torch"]
