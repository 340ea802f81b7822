"""SwiGLU's arithmetic, as device functions."""

import triton
import triton.language as tl

_FIRST_WITH_SIGNED_MINIMUM = tl.constexpr(86)


@triton.jit
def apply_limit(gate: tl.tensor, linear: tl.tensor, limit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    if limit is not None:
        limit = tl.cast(limit, tl.float32)
        gate = tl.minimum(gate, limit, propagate_nan=tl.PropagateNan.ALL)
        linear = tl.clamp(linear, -limit, limit, propagate_nan=tl.PropagateNan.ALL)
    return gate, linear


@triton.jit
def sigmoid(gate: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    """Of alpha * gate. A squared reciprocal root takes fewer instructions than a division, which matters for fp8."""
    root = tl.rsqrt(1 + tl.exp2(gate * (alpha * -1.4426950408889634)))
    return root * root


@triton.jit
def quick_limit(
    gate: tl.tensor, linear: tl.tensor, limit: tl.tensor, ARCH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`apply_limit` with one instruction less. The forward pass is no faster with it, as it takes more registers."""
    gate, clamped = apply_limit(gate, linear, limit)
    if limit is not None and ARCH >= _FIRST_WITH_SIGNED_MINIMUM:
        operands = [linear, tl.abs(tl.cast(limit, tl.float32))]
        clamped = tl.inline_asm_elementwise(
            "min.NaN.xorsign.abs.f32 $0, $1, $2;", "=r,r,r", operands, tl.float32, True, 1
        )
    return gate, clamped


@triton.jit
def quick_sigmoid(gate: tl.tensor, alpha: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """`sigmoid` with one instruction less on NVIDIA's cards. In fp8, instructions are as scarce as bytes."""
    if ARCH > 0:
        total = 1 + tl.exp2(gate * (alpha * -1.4426950408889634))
        share = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [total], tl.float32, True, 1)
    else:
        share = sigmoid(gate, alpha)
    return share


@triton.jit
def swiglu_fn(tile: tl.tensor, alpha: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """For use in another Triton kernel: gpt-oss's form, from [..., 2n] to [..., n] in fp32. `limit` may be None."""
    gate, linear = tl.split(tl.reshape(tile.to(tl.float32), tile.shape[:-1] + (tile.shape[-1] // 2, 2)))  # noqa: RUF005
    gate, linear = apply_limit(gate, linear, limit)
    return gate * sigmoid(gate, alpha) * (linear + 1)
