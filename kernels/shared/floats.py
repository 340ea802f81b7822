"""Conversions between fp32 and the bits of a narrower float, the same on every device.

FORMAT is the name of a torch dtype. Triton has no e4m3 before sm_89, and its interpreter rounds bf16 and fp8 wrongly,
so those are done with integers.
"""

import triton
import triton.language as tl

_FIRST_WITH_FP8 = tl.constexpr(89)


@triton.jit
def largest(FORMAT: tl.constexpr) -> tl.constexpr:
    """What saturation clamps to. fp16's is one step short of its largest, as in `triton_kernels`."""
    if FORMAT == "float8_e4m3fn":
        value = 448.0
    elif FORMAT == "float8_e5m2":
        value = 57344.0
    elif FORMAT == "float16":
        value = 65472.0
    elif FORMAT == "bfloat16":
        value = 3.3895313892515355e38
    else:
        value = 3.4028234663852886e38
    return value


@triton.jit
def _from_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _from_e4m3(bits: tl.tensor) -> tl.tensor:
    return _from_half(tl.where(bits & 0x7F == 0x7F, 0x7E00, ((bits & 0x80) << 8) | ((bits & 0x7F) << 7))) * 256.0


@triton.jit
def widen_pairs(pairs: tl.tensor, FORMAT: tl.constexpr, ARCH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The two floats in each integer, the one at the lower address first."""
    if FORMAT == "float32":
        low, high = (
            pairs.to(tl.int32).to(tl.float32, bitcast=True),
            (pairs >> 32).to(tl.int32).to(tl.float32, bitcast=True),
        )
    elif FORMAT == "bfloat16":
        low, high = (pairs << 16).to(tl.float32, bitcast=True), (pairs & -0x10000).to(tl.float32, bitcast=True)
    elif FORMAT == "float16":
        low, high = _from_half(pairs), _from_half(pairs >> 16)
    elif ARCH >= _FIRST_WITH_FP8:
        PROGRAM: tl.constexpr = (
            "cvt.rn.f16x2.e5m2x2 $0, $1;" if FORMAT == "float8_e5m2" else "cvt.rn.f16x2.e4m3x2 $0, $1;"
        )
        halves = tl.inline_asm_elementwise(PROGRAM, "=r,h", [pairs], tl.int32, is_pure=True, pack=1)
        low, high = _from_half(halves), _from_half(halves >> 16)
    elif FORMAT == "float8_e5m2":
        low, high = _from_half(pairs << 8), _from_half(pairs & -0x100)
    else:
        low, high = _from_e4m3(pairs.to(tl.int32)), _from_e4m3(pairs.to(tl.int32) >> 8)
    return low, high


@triton.jit
def widen_singly(values: tl.tensor, FORMAT: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """fp8 comes as bytes."""
    if values.dtype == tl.uint8:
        if ARCH >= _FIRST_WITH_FP8:
            values = values.to(tl.float8e5 if FORMAT == "float8_e5m2" else tl.float8e4nv, bitcast=True)
        else:
            values = widen_pairs(values.to(tl.int16), FORMAT, ARCH)[0]
    return values.to(tl.float32)


@triton.jit
def _round_off(bits: tl.tensor, DROPPED: tl.constexpr) -> tl.tensor:
    """To nearest, and to even on a tie."""
    return (bits + ((1 << (DROPPED - 1)) - 1) + ((bits >> DROPPED) & 1)) >> DROPPED


@triton.jit
def _to_fp8(values: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr, LARGEST: tl.constexpr) -> tl.tensor:
    magnitude = tl.minimum(tl.abs(values), LARGEST)
    normal = _round_off(magnitude.to(tl.int32, bitcast=True) - ((127 - BIAS) << 23), 23 - MANTISSA)
    # Added to this number, a value is rounded to a whole number of subnormal steps.
    subnormal = (magnitude + 2.0 ** (24 - BIAS - MANTISSA)).to(tl.int32, bitcast=True) & 0x7F
    bits = tl.where(values != values, 0x7F, tl.where(magnitude < 2.0 ** (1 - BIAS), subnormal, normal))
    return (bits | ((values.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def round_to(values: tl.tensor, DTYPE: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """`DTYPE` is Triton's fp32, fp16 or bf16."""
    if DTYPE.is_bf16() and ARCH == 0:
        bits = tl.where(values != values, 0x7FFF, _round_off(values.to(tl.int32, bitcast=True), 16))
        values = bits.to(tl.int16).to(DTYPE, bitcast=True)
    return values.to(DTYPE)


@triton.jit
def narrow(values: tl.tensor, FORMAT: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """As unsigned integers. fp8 saturates, as the GPU's own conversion does."""
    if FORMAT == "float32":
        bits = values.to(tl.uint32, bitcast=True)
    elif FORMAT == "bfloat16" or FORMAT == "float16":
        bits = round_to(values, tl.float16 if FORMAT == "float16" else tl.bfloat16, ARCH).to(tl.uint16, bitcast=True)
    elif ARCH >= _FIRST_WITH_FP8:
        bits = values.to(tl.float8e5 if FORMAT == "float8_e5m2" else tl.float8e4nv).to(tl.uint8, bitcast=True)
    elif FORMAT == "float8_e5m2":
        bits = _to_fp8(values, 2, 15, 57344.0)
    else:
        bits = _to_fp8(values, 3, 7, 448.0)
    return bits


@triton.jit
def narrow_pairs(low: tl.tensor, high: tl.tensor, FORMAT: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """The inverse of `widen_pairs`."""
    if ARCH >= _FIRST_WITH_FP8 and (FORMAT == "float8_e5m2" or FORMAT == "float8_e4m3fn"):
        # Not with `narrow`: ptxas 12.8 miscompiles regrouping the two bytes that one conversion gives.
        PROGRAM: tl.constexpr = (
            "cvt.rn.satfinite.e5m2x2.f32 $0, $2, $1;"
            if FORMAT == "float8_e5m2"
            else "cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;"
        )
        pairs = tl.inline_asm_elementwise(PROGRAM, "=h,r,r", [low, high], tl.int16, is_pure=True, pack=1)
    else:
        first, second = narrow(low, FORMAT, ARCH), narrow(high, FORMAT, ARCH)
        BITS: tl.constexpr = first.dtype.primitive_bitwidth
        PAIR: tl.constexpr = tl.int64 if BITS == 32 else tl.int32 if BITS == 16 else tl.int16
        pairs = first.to(PAIR) | (second.to(PAIR) << BITS)
    return pairs


@triton.jit
def widen(values: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    if ARCH > 0 and values.dtype == tl.bfloat16:
        # Triton's own conversion takes three instructions for a pair, and instructions are nearly as scarce as bytes.
        PROGRAM: tl.constexpr = "{ .reg .b32 p; mov.b32 p, $2; shl.b32 $0, p, 16; and.b32 $1, p, 0xffff0000; }"
        values = tl.inline_asm_elementwise(PROGRAM, "=r,=r,r", [values], tl.float32, is_pure=True, pack=2)
    return values.to(tl.float32)
