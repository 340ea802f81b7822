import pytest
import torch

from tests.kernels.common import DTYPES, poisoned, rounding, sample_configs
from tiletune.kernels.routing import routing
from tiletune.kernels.swiglu import PrecisionConfig, swiglu, swiglu_torch
from tiletune.kernels.swiglu.tuning import SWIGLU

LIMITED = PrecisionConfig(limit=7.0)


def assert_matches(result, a, precision=LIMITED):
    assert result.dtype == a.dtype
    expected = swiglu_torch(a.float(), 1.702, precision)
    torch.testing.assert_close(result.float(), expected, rtol=rounding(a.dtype), atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("function", [swiglu, swiglu_torch])
@pytest.mark.parametrize(
    ("limit", "expected"),
    [(7, [2.537387, 55.99963, 2.434776e-6, -0.2313063]), (None, [2.537387, 110, 3.652163e-6, -0.2313063])],
)
def test_known_values(device, function, limit, expected):
    a = torch.tensor([1, 2, 10, 10, -10, -10, -1, 0.5], device=device)
    assert function(a, 1.702, PrecisionConfig(limit)).tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [(1, 2), (4, 64), (37, 94), (2, 3, 1030)])
def test_sampled_configs_match_the_reference(device, dtype, size):
    a = (4 * torch.randn(size, device=device)).to(dtype)
    for config in sample_configs(SWIGLU, 3, rows=size[0], width=size[-1], dtype=dtype):
        assert_matches(poisoned(swiglu, a, 1.702, LIMITED, config=config), a)


@pytest.mark.parametrize(
    "view", [lambda a: a.T, lambda a: a[::2, 1:9], lambda a: a[:1].expand(5, -1), lambda a: a.flatten()[1:-1]]
)
def test_any_strides_and_alignment(device, view):
    a = view(torch.randn(12, 20, device=device))
    assert_matches(swiglu(a, 1.702, LIMITED), a)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_limits_keep_nan(device):
    a = torch.tensor([[torch.nan, 1, 1, torch.nan, torch.inf, -torch.inf, -200, 3]], device=device)
    result = swiglu(a, 1.702, LIMITED)
    assert result.isnan().tolist() == [[True, True, False, False]]
    assert_matches(result, a)


@pytest.mark.parametrize(("size", "expected"), [((0, 8), (0, 4)), ((3, 0), (3, 0))])
def test_empty_input(device, size, expected):
    assert swiglu(torch.empty(size, device=device), 1.0, LIMITED).shape == expected


@pytest.mark.parametrize(("rows", "computed"), [(20, 6), (4, 4)])
def test_routing_data_limits_the_rows(device, rows, computed):
    data, _, _ = routing(torch.randn(10, 8, device=device), 2, n_rows=3)
    a = torch.randn(rows, 12, device=device)
    result = poisoned(swiglu, a, 1.702, LIMITED, data)
    assert_matches(result[:computed], a[:computed])
    assert result[computed:].isnan().all()


def test_bad_arguments_are_named(device):
    a = torch.randn(2, 4, device=device)
    with pytest.raises(ValueError, match=r"\(2, 3\).*even"):
        swiglu(a[:, :3], 1.0, LIMITED)
    with pytest.raises(ValueError, match=r"dtype torch\.int32"):
        swiglu(a.int(), 1.0, LIMITED)
    with pytest.raises(ValueError, match="device meta"):
        swiglu(a.to("meta"), 1.0, LIMITED)
    with pytest.raises(ValueError, match="limit"):
        swiglu(a, 1.0, PrecisionConfig(-1))
    with pytest.raises(ValueError, match="not a config of swiglu"):
        swiglu(a, 1.0, LIMITED, config={"BLOCK": 3})
    with pytest.raises(NotImplementedError, match="forward-only"):
        swiglu(a.requires_grad_(), 1.0, LIMITED)
