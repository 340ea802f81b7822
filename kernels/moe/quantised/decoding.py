"""Device functions that turn scale bytes, fp8 and MXFP4 codes into floats.

A thread of the matrix unit needs pairs of columns that lie 8 apart, but reads a block's 16 bytes fastest as one piece.
So each run of 128 decoded columns is left in the order in which the threads hold them, and the other operand is put
into that order. Column 32c + 8w + 4e + i comes to stand at 32w + 8i + 2c + e.
"""

import triton
import triton.language as tl

from tiletune.kernels.shared.floats import widen_pairs

FIRST_WITH_BF16 = tl.constexpr(80)
# Values that are lowered by this many bits take one product, for scale bytes up to the second. In bf16 they are exact
# for every smaller byte, and in fp16 down to the third.
LOWERED_BITS, LARGEST_LOWERED, _SMALLEST_IN_FP16 = tl.constexpr(5), tl.constexpr(133), tl.constexpr(109)
# Adding -0 keeps a zero's sign.
_SCALE_BF16, _SCALE_FP16 = (
    tl.constexpr(f"{{ .reg .b32 z, t; mov.b32 z, 0x80008000; fma.rn.{pair} t, $2, $3, z; mov.b32 {{$0, $1}}, t; }}")
    for pair in ("bf16x2", "f16x2")
)
_MERGE = tl.constexpr("lop3.b32 $0, $1, $2, $3, 0xe4;")
_HALVE = tl.constexpr("mov.b32 {$0, $1}, $2;")
_WIDEN_FOUR = tl.constexpr(
    "{ .reg .b16 a, b, l, h; .reg .b32 p; mov.b32 {a, b}, $4;"
    " cvt.rn.f16x2.e4m3x2 p, a; mov.b32 {l, h}, p; cvt.f32.f16 $0, l; cvt.f32.f16 $1, h;"
    " cvt.rn.f16x2.e4m3x2 p, b; mov.b32 {l, h}, p; cvt.f32.f16 $2, l; cvt.f32.f16 $3, h; }"
)


@triton.jit
def scale_of(stored: tl.tensor) -> tl.tensor:
    """In fp32, from fp32 or a byte b, which stands for 2^(b - 127). That of 0 is subnormal, and 255 is NaN."""
    if stored.dtype != tl.float32:
        exponents = stored.to(tl.int32)
        bits = (exponents << 23) | tl.where((exponents == 0) | (exponents == 255), 0x400000, 0)
        stored = bits.to(tl.float32, bitcast=True)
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
def _merge_bits(chosen: tl.tensor, others: tl.tensor, MASK: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    if ARCH == 0:
        merged = (chosen & MASK) | (others & ~MASK)
    else:  # LLVM would fold the later masks into this one, which takes more instructions.
        merged = tl.inline_asm_elementwise(_MERGE, "=r,r,r,r", [chosen, others, MASK], tl.int32, is_pure=True, pack=1)
    return merged


@triton.jit
def _bf16_pairs(words: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """[..., 2, 2] for i from 0 to 3: nibbles i and i + 4 as two bf16, each 2^-126 of its value."""
    # Two neighbouring nibbles have their signs moved away from their magnitudes at once.
    lower = _merge_bits(words << 8, words << 2, -0x77FF7800, ARCH)
    upper = _merge_bits(words, words >> 6, -0x77FF7800, ARCH)
    return tl.join(tl.join(lower << 4, upper << 4), tl.join(lower, upper)) & -0x7E3F7E40


@triton.jit
def _fp16_pairs(words: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """The same as two fp16, each 2^-14 of its value."""
    even = _merge_bits(words << 4, words << 1, -0x7F7F7F80, ARCH)
    odd = _merge_bits(words, words >> 3, -0x7F7F7F80, ARCH)
    return tl.join(tl.join(even << 8, even), tl.join(odd << 8, odd)) & -0x71FF7200


@triton.jit
def fp16_codes(words: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """Those pairs, as [..., 2, 2, 2] of fp16."""
    pairs = _fp16_pairs(words, ARCH)
    if ARCH == 0:
        low, high = pairs.to(tl.int16), (pairs >> 16).to(tl.int16)
    else:  # LLVM would mask each half by itself.
        low, high = tl.inline_asm_elementwise(_HALVE, "=h,=h,r", [pairs], (tl.int16, tl.int16), is_pure=True, pack=1)
    return tl.join(low, high).to(tl.float16, bitcast=True)


@triton.jit
def exact_codes(nibbles: tl.tensor) -> tl.tensor:
    """The value in fp32 of each integer's lowest four bits."""
    tiny = (((nibbles & 8) << 12) | ((nibbles & 7) << 9)).to(tl.int16).to(tl.float16, bitcast=True)
    # Raised in fp16, since a compiler may merge two factors in fp32.
    return (tiny * 16384).to(tl.float32)


@triton.jit
def fitting_exponents(words: tl.tensor, exponents: tl.tensor, IN_FP16: tl.constexpr) -> tl.tensor:
    """A byte that is too small for fp16 is raised above LARGEST_LOWERED, unless its block holds only zeros."""
    if IN_FP16:
        magnitudes = tl.max(words.reshape(exponents.shape[0], exponents.shape[1], 4) & 0x77777777, axis=2)
        exponents = tl.where(exponents < _SMALLEST_IN_FP16, tl.where(magnitudes == 0, 127, 255), exponents)
    return exponents


@triton.jit
def _scaled(pairs: tl.tensor, factors: tl.tensor, PROGRAM: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Both hold two values in each integer. The products come as [..., 2]."""
    low, high = tl.inline_asm_elementwise(PROGRAM, "=h,=h,r,r", [pairs, factors], (tl.int16, tl.int16), True, 1)
    values = tl.join(low, high).to(DTYPE, bitcast=True)
    # If Triton saw the join, it would lay them out in fours for Ampere's matrix instruction, and shuffle them.
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], values.dtype, is_pure=False, pack=2)


@triton.jit
def decode_lowered(words: tl.tensor, exponents: tl.tensor, IN_FP16: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """From int32 [N, K / 8] and [N, K / 32] to [N, K], lowered, and in the order that the module describes.

    They are exact in fp16 or bf16 if none of `fitting_exponents` is above LARGEST_LOWERED, and may else be nonsense.
    """
    N: tl.constexpr = words.shape[0]
    RUNS: tl.constexpr = words.shape[1] // 16
    words, exponents = words.reshape(N, RUNS, 4, 4), exponents.reshape(N, RUNS, 4, 1)
    if ARCH < FIRST_WITH_BF16:
        codes = (fp16_codes(words, ARCH) * 2.0 ** (14 - LOWERED_BITS)).to(tl.float32).reshape(N, RUNS, 4, 16, 2)
        values = codes * scale_of(exponents)[:, :, :, :, None]
    elif IN_FP16:
        factors = (exponents - (127 + LOWERED_BITS - 14 - 15)) * 0x04000400
        values = _scaled(_fp16_pairs(words, ARCH).reshape(N, RUNS, 4, 16), factors, _SCALE_FP16, tl.float16)
    else:
        factors = (exponents - (LOWERED_BITS - 126)) * 0x00800080
        values = _scaled(_bf16_pairs(words, ARCH).reshape(N, RUNS, 4, 16), factors, _SCALE_BF16, tl.bfloat16)
    return values.permute(0, 1, 3, 2, 4).reshape(N, RUNS * 128)


@triton.jit
def decoded_places(columns: tl.tensor) -> tl.tensor:
    return columns // 128 * 128 + columns // 8 % 4 * 32 + columns % 4 * 8 + columns // 32 % 4 * 2 + columns // 4 % 2


@triton.jit
def in_decoded_order(values: tl.tensor, column: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Reorders [M, K], which is whole blocks of 32 from `column` on, and gives the places at which to store it."""
    M: tl.constexpr = values.shape[0]
    K: tl.constexpr = values.shape[1]
    BLOCKS: tl.constexpr = 4 if K >= 128 else K // 32
    values = values.reshape(M, K // (32 * BLOCKS), BLOCKS, 4, 2, 4).permute(0, 1, 3, 5, 2, 4).reshape(M, K)
    places = tl.arange(0, K)
    if BLOCKS == 4:
        columns = places + column
    else:
        columns = places // (2 * BLOCKS) * 8 + places % (2 * BLOCKS) + decoded_places(column)
        columns = tl.max_contiguous(tl.multiple_of(columns, 2 * BLOCKS), 2 * BLOCKS)
    return values, columns[None, :]
