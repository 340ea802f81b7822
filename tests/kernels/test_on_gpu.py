"""What the interpreter cannot show: real concurrency, large sizes, graphs and streams."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.kernels.common import assert_same_leaves, poisoned
from tests.kernels.products import BANDS, PERSISTENT, ROWS, SAMPLED, Product, assert_matches, in_strips
from tiletune.kernels.blocksparse import matmul
from tiletune.kernels.moe.registered import run_experts
from tiletune.kernels.moe.tuning import MOE
from tiletune.kernels.routing import routing, routing_torch
from tiletune.kernels.swiglu import PrecisionConfig, swiglu, swiglu_torch

pytestmark = pytest.mark.gpu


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


@pytest.mark.parametrize("weights", ["unquantised", "fp8_block", "mxfp4"])
@pytest.mark.parametrize("tokens", [1, 24, 600])
def test_a_planned_call_of_the_experts_gives_the_launchers_bits_for_other_tensors(device, weights, tokens):
    sizes = {"tokens": tokens, "hidden": 512, "width": 256, "experts": 8, "topk": 2, "local_share": 0.5}
    shape, kept = MOE.spec.shape(sizes | {"dtype": "bfloat16", "activation": "gpt_oss", "weights": weights}), []
    for _ in range(4):
        kept += MOE.make_inputs(shape, device)
        found = poisoned(run_experts, kept[-1], None, MOE.default(shape))
        assert torch.equal(found, MOE.launch(MOE.default(shape), kept[-1]))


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


@pytest.mark.parametrize(
    ("mode", "config"), [("dsd", PERSISTENT), ("dds", BANDS), ("dds", in_strips(64)), ("sdd", SAMPLED)], ids=str
)
def test_a_product_and_its_gradients_replay_from_a_graph_and_allocate_only_results(device, mode, config):
    def step(function, **options):
        result = function(*operands, **options)
        return result.detach(), *torch.autograd.grad(result, operands, torch.ones_like(result))

    product, graph = Product(mode, block=64, device=device), torch.cuda.CUDAGraph()
    operands = [each.requires_grad_() for each in product.operands(72, torch.bfloat16)]
    torch.cuda.reset_peak_memory_stats()
    with torch.no_grad():
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        size = product.op(*operands, config=config).nbytes
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before == size
    with torch.cuda.graph(graph):
        replayed = step(product.op, config=config)
    for each in operands:
        each.detach().normal_()
    graph.replay()
    for pair in zip(replayed, step(product.dense), strict=True):
        assert_matches(*pair)


def test_a_tma_launch_may_be_a_threads_first_use_of_the_gpu(device):
    product = Product("dsd", block=64, device=device)
    a, b = product.operands(64, torch.bfloat16)
    out = product.op(a, b, config=ROWS).zero_()
    with ThreadPoolExecutor(1) as thread:
        assert_matches(thread.submit(product.op, a, b, out, config=ROWS).result(), product.dense(a, b))


def test_more_than_2_to_the_31_elements(device):
    if torch.cuda.get_device_properties(device).total_memory < 32 * 2**30:
        pytest.skip("needs 32 GiB of GPU memory")
    a, precision = torch.randn(80_000, 36_864, dtype=torch.bfloat16, device=device), PrecisionConfig(7.0)
    whole, tail = a.detach().requires_grad_(), a[-64:].detach().requires_grad_()
    for form in ("gpt_oss", "silu"):
        found, expected = swiglu(whole, 1.702, precision, form=form), swiglu_torch(tail, 1.702, precision, form=form)
        torch.testing.assert_close(found[-64:], expected)
        found.backward(found.detach())
        expected.backward(found[-64:].detach())
        torch.testing.assert_close(whole.grad[-64:], tail.grad)
        whole.grad = tail.grad = found = None
    del whole

    # The output alone has more than 2^31 elements.
    eight_bit = a.view(torch.uint8).bitwise_and(0xB7).view(torch.float8_e4m3fn)
    found, expected = swiglu(eight_bit, 1.702, precision)[-64:], swiglu_torch(eight_bit[-64:], 1.702, precision)
    torch.testing.assert_close(found.float(), expected.float(), rtol=2**-3, atol=2**-9)

    logits = a[:, :128]
    assert_same_leaves(routing(logits, 4), routing_torch(logits, 4))

    layout = torch.zeros(1, 1, 625)
    layout[0, 0, -1] = 1
    identity, matrix = torch.eye(128, dtype=a.dtype, device=device)[None, None], a[None, None]
    for config in (None, ROWS, PERSISTENT, in_strips(128)):
        assert torch.equal(matmul(layout, 128, "dsd", device)(identity, matrix, config=config)[0, 0], a[-128:])
    for config in (ROWS, in_strips(128)):
        tall = matmul(layout, 128, "dsd", device, trans_a=True)(identity, matrix[:, :, -128:], config=config)
        assert (torch.equal(tall[0, 0, -128:], a[-128:]), tall[0, 0, -256:-128].any()) == (True, False)
        del tall
    layout = torch.zeros(1, 1, 1250)
    layout[0, 0, -1] = 1
    identity = identity[:, :, :64, :64]
    assert torch.equal(matmul(layout, 64, "dsd", device)(identity, matrix, config=BANDS)[0, 0], a[-64:])
    for config in (None, SAMPLED):
        assert torch.equal(
            matmul(layout.mT, 64, "sdd", device)(matrix[..., :64], identity, config=config)[0, 0], a[-64:, :64]
        )


def test_more_than_65535_batches(device):
    a = torch.randn(70_000, 1, 16, 16, dtype=torch.float16, device=device)
    expected, heads = (a.float() @ a.float()).half(), a.transpose(0, 1)
    for mode in ("sdd", "dsd", "dds"):
        torch.testing.assert_close(matmul(torch.ones(1, 1, 1), 16, mode, device)(a, a), expected)
        torch.testing.assert_close(matmul(torch.ones(70_000, 1, 1), 16, mode, device)(heads, heads)[0], expected[:, 0])
