"""Updates in place that are as small as a rounding."""

import pytest
import torch

from tiletune.tuner.checking.updates import missed_update


def step(weights, gradient, rate):
    return (weights.float() - rate * gradient.float()).to(weights.dtype)


@pytest.fixture
def weights():
    return (1 + torch.rand(4096)).bfloat16()


@pytest.mark.parametrize(
    ("skipped", "rate"),
    [(slice(None), 0.006), (slice(-4, None), 0.006), (slice(None, None, 2), 0.006), (slice(-1, None), 0.016)],
    ids=["all", "a short tail", "every other", "the last"],
)
def test_skipped_elements_are_found(weights, skipped, rate):
    wanted = step(weights, torch.ones(4096), rate)
    found = wanted.clone()
    found[skipped] = weights[skipped]
    assert "misses an update" in missed_update(found, wanted, weights)


@pytest.mark.parametrize("share", [0.5, 2])
def test_an_update_of_the_wrong_size_is_found(weights, share):
    found, wanted = (step(weights, torch.ones(4096), rate) for rate in (share * 0.03, 0.03))
    assert missed_update(found, wanted, weights)


@pytest.mark.parametrize("rate", [1e-3, 4e-3, 1e-2, 0.1])
@pytest.mark.parametrize("rounding", ["twice", "stochastic"])
def test_other_roundings_pass(weights, rate, rounding):
    gradient = torch.randn(4096).bfloat16()
    if rounding == "twice":
        found = weights - rate * gradient
    else:
        found = (weights.float() - rate * gradient.float() + (torch.rand(4096) - 0.5) * 2**-7).bfloat16()
    assert missed_update(found, step(weights, gradient, rate), weights) is None


def test_rows_that_share_a_rounding_pass_in_32_bits():
    before = torch.nn.functional.normalize(torch.randn(32, 256), dim=1)
    assert missed_update(before.clone(), before * (1 + 2**-22), before) is None
    assert missed_update(before.clone(), before * (1 + 2**-18), before)
