"""How near a config's result must be, where the user does not say."""

import pytest
import torch

from tiletune.tuner.checking.output_check import OutputCheck


def differs(found, wanted, before=None, atol=None, rtol=None):
    start = torch.full_like(wanted, torch.nan) if before is None else before
    return OutputCheck(wanted, start, [], atol, rtol).difference(found) is not None


@pytest.mark.parametrize(("dtype", "rate"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-3)])
def test_a_small_update_that_is_skipped_shows(dtype, rate):
    before, gradient = torch.randn(2, 4096).to(dtype)
    after = before - rate * gradient
    assert differs(torch.cat([after[:3000], before[3000:]]), after, before)
    assert not differs((before.double() - rate * gradient.double()).to(dtype), after, before)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rows_of_unlike_sizes_may_each_round_differently(dtype):
    """As in causal attention, whose first rows average few values."""
    values, rows = torch.randn(2048, 64).to(dtype).float(), torch.arange(1, 2049)[:, None]
    weights = torch.rand(2048, 2048).tril()
    one, other = (((weights * scale).to(dtype).float() @ values / scale / rows).to(dtype) for scale in (1, 0.7))
    assert not torch.equal(one, other) and not differs(one, other)
    other[-1] *= 1.1
    assert differs(one, other)


def test_huge_fills_and_leftovers_excuse_nothing():
    wanted = torch.cat([torch.ones(1000), torch.full((24,), -1e30)])
    found = wanted.clone()
    found[999] = 1.1
    assert differs(found, wanted) and differs(found, wanted, before=torch.full_like(wanted, 1e30))


def test_values_that_are_not_finite_must_match():
    wanted = torch.tensor([1, torch.inf, torch.nan])
    assert not differs(torch.tensor([1 + 1e-6, torch.inf, torch.nan]), wanted)
    assert all(differs(torch.tensor(each), wanted) for each in ([1, 1e38, torch.nan], [1, torch.inf, 0.0]))


def test_a_given_tolerance_is_taken_as_it_is():
    wanted = torch.tensor([0.0, 100.0])
    assert not differs(wanted + torch.tensor([0.4, 1.4]), wanted, atol=0.5, rtol=0.01)
    assert differs(wanted + 1e-5, wanted, atol=0, rtol=0)


def test_an_fp8_value_may_be_one_step_off():
    wanted, near, far = (torch.tensor([1, each]).to(torch.float8_e4m3fn) for each in (8, 9, 12))
    assert not differs(near, wanted) and differs(far, wanted)


def test_atomic_sums_in_16_bits_may_come_in_any_order_but_must_be_whole():
    parts, zeros = torch.randn(24, 2**15).bfloat16(), torch.zeros(2**15).bfloat16()
    expected = OutputCheck(sum(parts), zeros, [], None, None, is_sum=True)
    assert expected.difference(sum(parts.flip(0))) is None
    assert expected.difference(sum(parts[1:])) is not None
