"""What the interpreter cannot show: real concurrency, large sizes, graphs and streams."""

import pytest
import torch

from tests.kernels.common import assert_same_leaves, poisoned, sample_configs
from tiletune.client.registry import find_kernel
from tiletune.kernels.blocksparse import matmul
from tiletune.kernels.routing import routing, routing_torch
from tiletune.kernels.swiglu import PrecisionConfig, swiglu, swiglu_torch
from tiletune.tuner.checking import find_difference

pytestmark = pytest.mark.gpu

PRODUCT = {"m": 512, "n": 768, "k": 1024, "density": 0.3, "batch": 3}
AWKWARD = [
    ("swiglu", {"rows": 1021, "width": 2878, "dtype": "bfloat16"}),
    ("swiglu", {"rows": 77, "width": 5760, "dtype": "float32"}),
    ("routing", {"tokens": 13, "experts": 160, "topk": 6, "dtype": "float32"}),
    ("routing", {"tokens": 1999, "experts": 384, "topk": 6, "dtype": "bfloat16", "sm_first": True}),
    ("routing", {"tokens": 70001, "experts": 128, "topk": 4, "dtype": "float16"}),
    ("routing", {"tokens": 4097, "experts": 8, "topk": 2, "dtype": "bfloat16"}),
    ("blocksparse", {**PRODUCT, "mode": "sdd", "block": 16, "dtype": "bfloat16", "k": 1001, "trans_c": True}),
    ("blocksparse", {**PRODUCT, "mode": "sdd", "block": 64, "dtype": "float16", "trans_b": True}),
    ("blocksparse", {**PRODUCT, "mode": "sdd", "block": 32, "dtype": "float32", "tf32": True}),
    ("blocksparse", {**PRODUCT, "mode": "dsd", "block": 128, "dtype": "bfloat16", "n": 333, "trans_a": True}),
    ("blocksparse", {**PRODUCT, "mode": "dsd", "block": 16, "dtype": "float32"}),
    ("blocksparse", {**PRODUCT, "mode": "dds", "block": 32, "dtype": "bfloat16", "m": 528}),
]


@pytest.mark.parametrize(("name", "axes"), AWKWARD, ids=str)
def test_sampled_configs_pass_on_awkward_shapes_with_the_same_bits_each_time(device, name, axes):
    from triton.runtime.errors import OutOfResources

    tunable = find_kernel(name)
    shape = tunable.spec.shape(axes)
    inputs = tunable.make_inputs(shape, device)
    expected = tunable.reference(*inputs)
    for config in sample_configs(tunable, 8, **axes):
        try:
            first, second = (poisoned(tunable.launch, config, *inputs) for _ in range(2))
        except OutOfResources:
            assert config != tunable.default(shape)
            continue
        assert find_difference(first, expected, tunable.tolerance(shape)) is None, config
        assert find_difference(first, second, type(tunable.tolerance(shape))(0, 0)) is None, config


@pytest.mark.parametrize("warps", [1, 2, 4, 8, 16])
@pytest.mark.parametrize(("experts", "k"), [(32, 4), (8, 2), (128, 4), (24, 3)])
def test_one_launch_routing_in_every_register_layout(device, warps, experts, k):
    config, tunable = {"LAUNCHES": 1, "num_warps": warps}, find_kernel("routing")
    for tokens in (2, 7, 17, 33):
        logits = torch.randn(tokens, experts, device=device)
        if tunable.allows(config, {"tokens": tokens, "experts": experts, "topk": k}):
            result = poisoned(routing, logits, k, simulated_ep=2, config=config)
            assert_same_leaves(result, routing_torch(logits, k, simulated_ep=2))


def test_first_launches_inside_graph_capture(device):
    logits, a = torch.randn(300, 24, device=device), torch.randn(1, 1, 64, 128, device=device)
    op, precision = matmul(torch.ones(1, 2, 2), 32, "sdd", device, trans_b=True), PrecisionConfig(3.0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        routed, gated, blocks = routing(logits, 3), swiglu(a, 1.0, precision), op(a, a)
    logits.normal_()
    a.normal_()
    graph.replay()
    assert_same_leaves(routed, routing_torch(logits, 3))
    torch.testing.assert_close(gated, swiglu_torch(a, 1.0, precision))
    torch.testing.assert_close(blocks[0, 1], a[0, 0, :32] @ a[0, 0, 32:].T, rtol=1e-4, atol=1e-4)


def test_more_than_2_to_the_31_elements(device):
    if torch.cuda.get_device_properties(device).total_memory < 32 * 2**30:
        pytest.skip("needs 32 GiB of GPU memory")
    a, precision = torch.randn(80_000, 36_864, dtype=torch.bfloat16, device=device), PrecisionConfig(7.0)
    torch.testing.assert_close(swiglu(a, 1.702, precision)[-64:], swiglu_torch(a[-64:], 1.702, precision))

    logits = a[:, :128]
    assert_same_leaves(routing(logits, 4), routing_torch(logits, 4))

    layout = torch.zeros(1, 1, 625)
    layout[0, 0, -1] = 1
    identity = torch.eye(128, dtype=a.dtype, device=device)[None, None]
    assert torch.equal(matmul(layout, 128, "dsd", device)(identity, a[None, None])[0, 0], a[-128:])


def test_more_than_65535_batches(device):
    a = torch.randn(70_000, 1, 16, 16, dtype=torch.float16, device=device)
    result = matmul(torch.ones(1, 1, 1), 16, "dsd", device)(a, a)
    torch.testing.assert_close(result, (a.float() @ a.float()).half())
