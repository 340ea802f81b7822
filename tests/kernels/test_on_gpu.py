"""What the interpreter cannot show: real concurrency, large sizes, graphs and streams."""

import itertools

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


def test_one_expert_may_get_all_the_slots_that_two_launches_allow(device):
    logits, ids = torch.randn(16384, 8, device=device), torch.full((16384, 4), 5, device=device)
    config = {"LAUNCHES": 2, "BLOCK": 64, "num_warps": 4, "PLACE_WARPS": 4}
    assert_same_leaves(routing(logits, 4, expt_indx=ids, config=config), routing_torch(logits, 4, expt_indx=ids))


def test_a_chain_of_early_launches_waits_for_its_inputs(device):
    """Each kernel may start while the one before it ends, and gets memory that the one before that still used."""

    def chain(route, activate):
        logits, results = start, []
        for rows in range(100, 1200, 55):
            wide = (logits[:, order] + start).repeat(1, 4)
            logits = activate(activate(wide, 1.0, precision), 1.0, precision)
            data, gather, _ = route(logits, 4, False, None, 1, rows)
            routed = activate(wide, 1.0, precision, data)[: 4 * rows]
            results += [gather.dst_indx.clone(), routed.view(torch.int32).flatten().clone()]
        return torch.cat(results)

    def waited_for(function):
        return lambda *arguments: (torch.cuda.synchronize(), function(*arguments), torch.cuda.synchronize())[1]

    start, order = torch.randn(5000, 128, device=device).bfloat16(), torch.randperm(128, device=device)
    precision = PrecisionConfig(2.0)
    expected, graph = chain(waited_for(routing), waited_for(swiglu)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = chain(routing, swiglu)
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(20):
            graph.replay()
            assert torch.equal(replayed, expected)
        assert torch.equal(chain(routing, swiglu), expected)


def test_repeated_launches_tell_alignments_and_special_sizes_apart(device):
    values, precision = torch.randn(300 * 32 + 2, device=device).half(), PrecisionConfig(3.0)
    for _, rows, start in itertools.product(range(2), (256, 255, 129, 1), (0, 2)):
        a = values[start : start + 32 * rows].view(rows, 32)
        assert_same_leaves(poisoned(routing, a, 4), routing_torch(a, 4))
        for each in (a, a.flatten()[: 2 * rows]):
            torch.testing.assert_close(poisoned(swiglu, each, 1.0, precision), swiglu_torch(each, 1.0, precision))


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
    whole, tail = a.detach().requires_grad_(), a[-64:].detach().requires_grad_()
    found, expected = swiglu(whole, 1.702, precision), swiglu_torch(tail, 1.702, precision)
    torch.testing.assert_close(found[-64:], expected)
    found.backward(found.detach())
    expected.backward(found[-64:].detach())
    torch.testing.assert_close(whole.grad[-64:], tail.grad)
    del whole, found

    # The output alone has more than 2^31 elements.
    eight_bit = a.view(torch.uint8).bitwise_and(0xB7).view(torch.float8_e4m3fn)
    found, expected = swiglu(eight_bit, 1.702, precision)[-64:], swiglu_torch(eight_bit[-64:], 1.702, precision)
    torch.testing.assert_close(found.float(), expected.float(), rtol=2**-3, atol=2**-9)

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
