"""Running softmax sums and running variances, which take one pass over the data."""

import triton
import triton.language as tl

from tiletune.kernels.helpers.arithmetic import computable, exp, maximum
from tiletune.kernels.helpers.compile_time import axis_from_front
from tiletune.kernels.helpers.reductions import max2


@triton.jit
def _rescaling(old_max: tl.tensor, new_max: tl.tensor, use_fast_math: tl.constexpr) -> tl.tensor:
    """Minus infinity less itself would be NaN."""
    return exp(tl.where(new_max == float("-inf"), 0.0, old_max - new_max), use_fast_math)


@triton.jit
def online_softmax_combine(
    lhs_max: tl.tensor, lhs_sum: tl.tensor, rhs_max: tl.tensor, use_fast_math: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Adds the value `rhs_max` to a pair (max, Σ exp(value - max)), which starts as (-inf, 0)."""
    new_max = maximum(lhs_max, rhs_max)
    return new_max, lhs_sum * _rescaling(lhs_max, new_max, use_fast_math) + _rescaling(rhs_max, new_max, use_fast_math)


@triton.jit
def online_softmax_reduce(
    lhs_max: tl.tensor, lhs_sum: tl.tensor, dim: tl.constexpr, use_fast_math: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Merges such pairs along an axis."""
    new_max = max2(lhs_max, dim)
    return new_max, tl.sum(lhs_sum * _rescaling(lhs_max, tl.expand_dims(new_max, dim), use_fast_math), dim)


@triton.jit
def welford_reduce(
    value: tl.tensor, mean: tl.tensor, m2: tl.tensor, weight: tl.tensor, first_iteration: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds a sample to a triple (mean, Σ (sample - mean)², count), or on the first iteration starts one."""
    deviation, new_weight = computable(value - mean), computable(weight) + 1
    new_mean = mean + deviation / new_weight
    return (
        tl.where(first_iteration, value, new_mean),
        tl.where(first_iteration, 0, m2 + deviation * (value - new_mean)),
        tl.where(first_iteration, 1, new_weight),
    )


@triton.jit
def welford_combine(
    mean_1: tl.tensor, m2_1: tl.tensor, weight_1: tl.tensor, mean_2: tl.tensor, m2_2: tl.tensor, weight_2: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Merges two such triples. The mean of one whose count is 0 is ignored."""
    weight = computable(weight_1 + weight_2)
    gap = computable(mean_2 - mean_1)
    step = gap * (weight_2 / weight)
    # Equal means may be infinite, and their gap NaN.
    mean = tl.where(mean_1 == mean_2, mean_1, mean_1 + step)
    mean = tl.where(weight_2 == 0, mean_1, tl.where(weight_1 == 0, mean_2, mean))
    between = tl.where(weight_2 == 0, 0, tl.where(weight_1 == 0, 0, gap * step * weight_1))
    return mean, computable(m2_1 + m2_2) + between, weight


@triton.jit
def welford(
    mean: tl.tensor, m2: tl.tensor, weight: tl.tensor, dim: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Merges such triples along an axis."""
    triples = computable(mean), computable(m2), computable(weight)
    mean, m2, weight = tl.reduce(triples, axis_from_front(dim, len(mean.shape)), welford_combine)
    return mean, m2, weight
