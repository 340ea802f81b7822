"""Device functions that turn scale bytes, fp8 and MXFP4 codes into floats.

A thread of the matrix unit needs pairs of columns that lie 8 apart, but reads a block's 16 bytes fastest as one piece.
So each run of 128 decoded columns is left in the order in which the threads hold them, and the other operand is put
into that order. Column 32c + 8w + 4e + i comes to stand at 32w + 8i + 2c + e.
"""

import triton
import triton.language as tl

from tiletune.kernels.shared.floats import widen_pairs

DECODED_EXPONENT = tl.constexpr(-126)
FIRST_WITH_BF16 = tl.constexpr(80)
# Values that are lowered by this many bits are still exact, and need one product for scale bytes up to the second.
LOWERED_BITS, LARGEST_LOWERED = tl.constexpr(5), tl.constexpr(133)
_NEGATIVE_ZEROS = "mov.b32 z, 0x80008000;"
# Two products, because 2^126 times the scale may not be finite. Adding -0 keeps a zero's sign.
_SCALE_PAIRS = tl.constexpr(
    f"{{ .reg .b32 z, c, t; {_NEGATIVE_ZEROS} mov.b32 c, 0x7e807e80;"
    " fma.rn.bf16x2 t, $2, c, z; fma.rn.bf16x2 t, t, $3, z; mov.b32 {$0, $1}, t; }"
)
_SCALE_ONCE = tl.constexpr(
    f"{{ .reg .b32 z, t; {_NEGATIVE_ZEROS} fma.rn.bf16x2 t, $2, $3, z; mov.b32 {{$0, $1}}, t; }}"
)
_WIDEN_FOUR = tl.constexpr(
    "{ .reg .b16 a, b, l, h; .reg .b32 p; mov.b32 {a, b}, $4;"
    " cvt.rn.f16x2.e4m3x2 p, a; mov.b32 {l, h}, p; cvt.f32.f16 $0, l; cvt.f32.f16 $1, h;"
    " cvt.rn.f16x2.e4m3x2 p, b; mov.b32 {l, h}, p; cvt.f32.f16 $2, l; cvt.f32.f16 $3, h; }"
)


@triton.jit
def _exponent_bits(exponents: tl.tensor) -> tl.tensor:
    """The bf16 of 2^(byte - 127). That of 0 is subnormal, and 255 is NaN."""
    exponents = exponents.to(tl.int32)
    return (exponents << 7) | tl.where((exponents == 0) | (exponents == 255), 0x40, 0)


@triton.jit
def scale_of(stored: tl.tensor) -> tl.tensor:
    """In fp32, from fp32 or a byte."""
    if stored.dtype != tl.float32:
        stored = (_exponent_bits(stored) << 16).to(tl.float32, bitcast=True)
    return stored


@triton.jit
def widen_fp8(values: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """To fp32, from e4m3 or its bits."""
    if ARCH == 0:  # The interpreter converts fp8 wrongly.
        values = widen_pairs(values.to(tl.uint8, bitcast=True), "float8_e4m3fn", ARCH)[0]
    else:
        # If it were pure, Triton would reorder the bytes before it, and not the registers after it.
        bits = values.to(tl.uint8, bitcast=True)
        values = tl.inline_asm_elementwise(_WIDEN_FOUR, "=r,=r,=r,=r,r", [bits], tl.float32, is_pure=False, pack=4)
    return values


@triton.jit
def mxfp4_pairs(words: tl.tensor) -> tl.tensor:
    """[..., 2, 2] for i from 0 to 3: nibbles i and i + 4 as two bf16, each 2^-126 of its value."""
    # One multiplication puts a nibble both at the exponent's foot and under the sign.
    upper = words >> 8
    even = tl.join((words & 0x000F000F) * 0x1040, (upper & 0x000F000F) * 0x1040)
    odd = tl.join((words & 0x00F000F0) * 0x104, (upper & 0x00F000F0) * 0x104)
    return tl.join(even, odd) & -0x7E3F7E40


@triton.jit
def decode_mxfp4(words: tl.tensor, exponents: tl.tensor, LOWERED: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """From int32 [N, K / 8] and bytes [N, K / 32] to exact values [N, K], in the order that the module describes.

    LOWERED needs bf16, and gives nonsense for a scale above LARGEST_LOWERED.
    """
    N: tl.constexpr = words.shape[0]
    RUNS: tl.constexpr = words.shape[1] // 16
    pairs = mxfp4_pairs(words.reshape(N, RUNS, 4, 4)).reshape(N, RUNS, 4, 16)
    scales = _exponent_bits(exponents).reshape(N, RUNS, 4, 1)
    if ARCH >= FIRST_WITH_BF16:
        if LOWERED:
            scales = (exponents.to(tl.int32).reshape(N, RUNS, 4, 1) - (DECODED_EXPONENT + LOWERED_BITS)) * 128
        PROGRAM: tl.constexpr = _SCALE_ONCE if LOWERED else _SCALE_PAIRS
        low, high = tl.inline_asm_elementwise(
            PROGRAM, "=h,=h,r,r", [pairs, scales * 0x10001], (tl.bfloat16, tl.bfloat16), is_pure=True, pack=1
        )
    else:
        # Through fp16, where the codes are 2^-14 of their values: a compiler may merge two factors in fp32.
        halves = (pairs & -0x7FFF8000) | ((pairs & 0x01C001C0) << 3)
        factors = (scales << 16).to(tl.float32, bitcast=True)
        low = (halves.to(tl.int16).to(tl.float16, bitcast=True) * 16384).to(tl.float32) * factors
        high = ((halves >> 16).to(tl.int16).to(tl.float16, bitcast=True) * 16384).to(tl.float32) * factors
    return tl.join(low, high).permute(0, 1, 3, 2, 4).reshape(N, RUNS * 128)


@triton.jit
def in_decoded_order(values: tl.tensor) -> tl.tensor:
    """Reorders the columns of [M, K] as `decode_mxfp4` does."""
    M: tl.constexpr = values.shape[0]
    K: tl.constexpr = values.shape[1]
    return values.reshape(M, K // 128, 4, 4, 2, 4).permute(0, 1, 3, 5, 2, 4).reshape(M, K)
