"""Functions to call inside Triton kernels, with the parameters of their namesakes in TorchInductor."""

from tiletune.compat.builtins import triton_builtin
from tiletune.compat.drivers import get_backend_options, set_driver_to_cpu, set_driver_to_gpu
from tiletune.kernels.helpers.arithmetic import (
    div_floor_integer,
    exp,
    is_floating,
    maximum,
    maximum_with_index,
    minimum,
    minimum_with_index,
    promote_to_tensor,
    randint64,
    remainder_integer,
)
from tiletune.kernels.helpers.assertions import device_assert_then
from tiletune.kernels.helpers.bits import frexp, pack_value_flag, unpack_flag, unpack_value
from tiletune.kernels.helpers.compile_time import constexpr_next_power_of_2, if_mask
from tiletune.kernels.helpers.reductions import any, max2, max_with_index, min2, min_with_index, prod, select_one
from tiletune.kernels.helpers.scan import exclusive_scan_decoupled_lookback, exclusive_scan_decoupled_lookback_64
from tiletune.kernels.helpers.searching import bucketize_binary_search
from tiletune.kernels.helpers.sorting import sort_with_index
from tiletune.kernels.helpers.statistics import (
    online_softmax_combine,
    online_softmax_reduce,
    welford,
    welford_combine,
    welford_reduce,
)
from tiletune.kernels.helpers.waiting import x_grid_barrier

__all__ = [
    "any",
    "bucketize_binary_search",
    "constexpr_next_power_of_2",
    "device_assert_then",
    "div_floor_integer",
    "exclusive_scan_decoupled_lookback",
    "exclusive_scan_decoupled_lookback_64",
    "exp",
    "frexp",
    "get_backend_options",
    "if_mask",
    "is_floating",
    "max2",
    "max_with_index",
    "maximum",
    "maximum_with_index",
    "min2",
    "min_with_index",
    "minimum",
    "minimum_with_index",
    "online_softmax_combine",
    "online_softmax_reduce",
    "pack_value_flag",
    "prod",
    "promote_to_tensor",
    "randint64",
    "remainder_integer",
    "select_one",
    "set_driver_to_cpu",
    "set_driver_to_gpu",
    "sort_with_index",
    "triton_builtin",
    "unpack_flag",
    "unpack_value",
    "welford",
    "welford_combine",
    "welford_reduce",
    "x_grid_barrier",
]
