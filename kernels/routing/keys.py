"""Packs a logit and its expert's id into one unsigned key, so that one `min` finds both.

Counting up from `first_key`, and wrapping around, keys run from +inf to -inf and then through NaN. Ties go to the
lower id.
"""

import triton
import triton.language as tl

# `to_keys` for two 16-bit values at once, in a third of the instructions that the compiler finds.
_PAIR_OF_KEYS = """{{
.reg .b32 one, zero, pair, signs;
mov.b32 one, {one}; mov.b32 zero, 0;
fma.rn.{dtype}x2 pair, $2, one, zero;
prmt.b32 signs, pair, 0, 0xBB99;
lop3.b32 pair, pair, signs, 0x7FFF7FFF, 0xD2;
prmt.b32 $0, $3, pair, 0x5410;
prmt.b32 $1, $4, pair, 0x7610;
}}"""
_FLOAT16_KEYS = tl.constexpr(_PAIR_OF_KEYS.format(dtype="f16", one="0x3C003C00"))
_BFLOAT16_KEYS = tl.constexpr(_PAIR_OF_KEYS.format(dtype="bf16", one="0x3F803F80"))


@triton.jit
def _flip(bits: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Reverses the order of positive numbers, whose bits are at the top of an int32. It is its own inverse."""
    return bits ^ (~(bits >> 31) & (0x7FFFFFFF if DTYPE.is_fp32() else 0x7FFF0000))


@triton.jit
def _top_aligned(values: tl.tensor) -> tl.tensor:
    if values.dtype == tl.float32:
        bits = values.to(tl.int32, bitcast=True)
    else:
        bits = values.to(tl.uint16, bitcast=True).to(tl.int32) << 16
    return bits


@triton.jit
def _widen(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    keys = codes.to(tl.uint32, bitcast=True)
    if DTYPE.is_fp32():
        keys = keys.to(tl.uint64) << 32
    return keys


@triton.jit
def first_key(DTYPE: tl.constexpr) -> tl.tensor:
    INFINITY: tl.constexpr = 0x7C000000 if DTYPE.is_fp16() else 0x7F800000
    return _widen(_flip(tl.full((1, 1), INFINITY, tl.int32), DTYPE), DTYPE)


@triton.jit
def to_keys(values: tl.tensor, experts: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    # -0 must tie with +0, and any NaN with any other. On NVIDIA's GPUs adding zero sees to both.
    if ARCH >= 80 and values.dtype != tl.float32 and values.numel > 1:
        PROGRAM: tl.constexpr = _FLOAT16_KEYS if values.dtype == tl.float16 else _BFLOAT16_KEYS
        keys = tl.inline_asm_elementwise(PROGRAM, "=r,=r,r,r,r", [values, experts], tl.uint32, is_pure=True, pack=2)
    else:
        if ARCH >= 80:
            bits = _top_aligned(values + 0.0)
        else:
            bits, wide = _top_aligned(values), values.to(tl.float32)
            bits = tl.where(wide != wide, 0x7FFF0000, tl.where(bits << 1 == 0, 0, bits))
        keys = _widen(_flip(bits, values.dtype), values.dtype)
        keys |= experts.to(keys.dtype)
    return keys


@triton.jit
def id_of(keys: tl.tensor) -> tl.tensor:
    return (keys & 0xFFFF).to(tl.int32)


@triton.jit
def value_of(keys: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """In fp32."""
    if DTYPE.is_fp32():
        values = _flip((keys >> 32).to(tl.int32), DTYPE).to(DTYPE, bitcast=True)
    else:
        values = (_flip(keys.to(tl.int32), DTYPE) >> 16).to(tl.int16).to(DTYPE, bitcast=True)
    return values.to(tl.float32)
