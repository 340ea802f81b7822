"""Numbers taken apart, and put together, as bits."""

import triton
import triton.language as tl

from tiletune.kernels.helpers.compile_time import unsigned_like


@triton.jit
def pack_value_flag(
    value: tl.tensor, flag: tl.tensor, DTYPE_VALUE_AS_UINT: tl.constexpr, DTYPE_PACK: tl.constexpr
) -> tl.tensor:
    """The value's bits in the upper half, and the flag in the lower."""
    HALF: tl.constexpr = DTYPE_PACK.primitive_bitwidth // 2
    tl.static_assert(DTYPE_VALUE_AS_UINT.primitive_bitwidth <= HALF, "the value must fit in half of DTYPE_PACK")
    bits = tl.cast(value, DTYPE_VALUE_AS_UINT, bitcast=True).to(DTYPE_PACK)
    return (bits << HALF) | (tl.cast(flag, DTYPE_PACK) & ((1 << HALF) - 1))


@triton.jit
def unpack_value(pack: tl.tensor, DTYPE_VALUE: tl.constexpr, DTYPE_VALUE_AS_UINT: tl.constexpr) -> tl.tensor:
    return (pack >> (pack.dtype.primitive_bitwidth // 2)).to(DTYPE_VALUE_AS_UINT).to(DTYPE_VALUE, bitcast=True)


@triton.jit
def unpack_flag(pack: tl.tensor, DTYPE_FLAG: tl.constexpr) -> tl.tensor:
    return (pack & ((1 << (pack.dtype.primitive_bitwidth // 2)) - 1)).to(DTYPE_FLAG)


@triton.jit
def frexp(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """m and an int32 e, with x = m·2^e and 0.5 ≤ |m| < 1. Zero, infinity and NaN give themselves and 0."""
    WIDTH: tl.constexpr = x.dtype.primitive_bitwidth
    tl.static_assert(x.dtype.is_floating() and WIDTH >= 16, "frexp takes fp16, bf16, fp32 or fp64")
    DIGITS: tl.constexpr = x.dtype.fp_mantissa_width
    BIAS: tl.constexpr = x.dtype.exponent_bias
    # With integers, so that a mode that flushes subnormals changes nothing.
    bits = x.to(unsigned_like(x.dtype), bitcast=True)
    field, fraction = (bits >> DIGITS).to(tl.int32) & (2 * BIAS + 1), bits & ((1 << DIGITS) - 1)
    # An integer's exponent as a float is the place of its leading one.
    if WIDTH == 64:
        leading = ((fraction | 1).to(tl.float64).to(tl.int64, bitcast=True) >> 52).to(tl.int32) - 1023
    else:
        leading = ((fraction | 1).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    shift = tl.where(field == 0, DIGITS - leading, 0)
    sign = bits >> (WIDTH - 1) << (WIDTH - 1)
    mantissa = sign | ((BIAS - 1) << DIGITS) | ((fraction << shift.to(bits.dtype)) & ((1 << DIGITS) - 1))
    exponent = tl.maximum(field, 1) - shift - (BIAS - 1)
    is_special = (bits == sign) | (field == 2 * BIAS + 1)
    return tl.where(is_special, bits, mantissa).to(x.dtype, bitcast=True), tl.where(is_special, 0, exponent)
