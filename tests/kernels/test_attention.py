import itertools
import random

import pytest
import torch
from torch.autograd import forward_ad

from tests.conftest import HAS_GPU
from tests.kernels.common import poisoned
from tests.kernels.sequences import TMA, assert_attends, bounds_of, operands, plain_attention, spans
from tiletune.core import grids
from tiletune.core.spaces.attention import SPECIALISED
from tiletune.kernels.attention import attention, operator
from tiletune.kernels.attention.request import checked_request
from tiletune.kernels.attention.tuning import ATTENTION
from tiletune.kernels.schedulers import KINDS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

LENGTHS = ["equal", "padded", "packed", "packed and padded"]
# Causal, with a layout, and with grouped heads.
OPTIONS = list(itertools.product([False, True], repeat=3))


def request_of(q, k, v, causal=False, scale=None, cu_seqlens=None, seqused=None, layout=None, block=128):
    return checked_request(q, k, v, causal, scale, cu_seqlens, seqused, layout, block)


def amid_nan(tensors, **lengths):
    """Copies that hold NaN in every row that no sequence uses."""
    copies = [torch.full_like(each, torch.nan) for each in tensors]
    for span, (copy, tensor) in itertools.product(spans(tensors[0], **lengths), zip(copies, tensors, strict=True)):
        copy[span] = tensor[span]
    return copies


def cases():
    """The interpreter takes one set of options per schedule and kind of lengths, so that each pair of them occurs."""
    for (row, schedule), (column, lengths) in itertools.product(enumerate(KINDS), enumerate(LENGTHS)):
        chosen = OPTIONS if HAS_GPU else [OPTIONS[(row + (0, 7, 2, 5)[column]) % 8]]
        yield from ((schedule, lengths, *options) for options in chosen)


@pytest.mark.parametrize(("schedule", "lengths", "causal", "sparse", "grouped"), [*cases()])
def test_every_option_and_schedule(device, schedule, lengths, causal, sparse, grouped):
    draw, longest = random.Random(str((schedule, lengths, causal, sparse, grouped))), 700 if HAS_GPU else 100
    group, block = draw.choice([2, 3]) if grouped else 1, draw.choice([16, 32, 64, 128])
    heads, dtype = group * (2 if HAS_GPU else 1), draw.choice([torch.float16, torch.bfloat16])
    longest = min(longest, 6 * block) if sparse and HAS_GPU else min(longest, 2 * block + 9) if sparse else longest
    sizes = [draw.randint(longest // 2, longest), 0, draw.randint(1, 20)]
    options = {"causal": causal, "scale": draw.choice([None, 0.2, -0.2])}
    rows = (sum(sizes) + 7,) if "packed" in lengths else (2, sizes[0])
    if "packed" in lengths:
        options["cu_seqlens"] = bounds_of(sizes, device, start=3)
    if "padded" in lengths:
        used = [draw.randint(sizes[0] // 3, sizes[0]), 0, 99]
        options["seqused"] = torch.tensor(used[: 3 if "packed" in lengths else 2], device=device)
    if sparse:
        side = -(-sizes[0] // block)
        options |= {"layout": torch.rand(draw.choice([1, heads]), side, side, device=device) < 0.6, "block": block}
    clean = operands(*rows, heads=heads, group=group, depth=draw.choice([64, 128]), dtype=dtype, device=device)
    request, expected = request_of(*clean, **options), plain_attention(*clean, **options)
    torch.testing.assert_close(ATTENTION.reference(request), expected, rtol=1e-4, atol=1e-4)
    config = draw.choice([each for each in ATTENTION.configs(request.shape()) if each["schedule"] == schedule])
    assert_attends(poisoned(attention, *amid_nan(clean, **options), **options, config=config), expected, config)


@pytest.mark.parametrize("cache_rows", [40, 48])
def test_packed_heads_and_tma_on_a_slice_of_a_cache_with_strided_lengths(device, cache_rows):
    x = operands(2, cache_rows, heads=4, group=2, device=device)
    x, seqused = [each[:, :40] for each in x], torch.tensor([[9, 0], [37, 0]], device=device)[:, 0]
    found = poisoned(attention, *x, seqused=seqused, config=TMA | {"PACK": True})
    assert_attends(found, plain_attention(*x, seqused=seqused))


def test_a_strided_layout_for_each_head(device):
    x, layout = (
        operands(1, 32, group=2, device=device),
        torch.tensor([[[1, 1], [0, 1]], [[0, 1], [0, 0]]], device=device),
    )
    assert_attends(attention(*x, layout=layout.mT, block=16), plain_attention(*x, layout=layout.mT, block=16))


@pytest.mark.parametrize("config", [None, TMA], ids=["default", "TMA"])
def test_a_value_reaches_no_other_sequence_and_no_row_whose_layout_excludes_it(device, config):
    q, k, v = operands(200, heads=1, device=device)
    layout = torch.tensor([[[1, 0, 0], [0, 0, 0], [1, 0, 1]]])
    options = {"cu_seqlens": bounds_of([150, 50], device), "layout": layout, "block": 64}
    expected = plain_attention(q, k, v, **options)
    k[64:128] = v[64:128] = v[150] = torch.nan
    found = attention(q, k, v, **options, config=config)
    assert_attends(found[:150], expected[:150])
    assert (found[64:128].eq(0).all(), found[150:].isnan().all()) == (True, True)


def later_value_cases():
    """The interpreter takes each kind of lengths once, and every option and way to load at least once."""
    if HAS_GPU:
        return itertools.product(LENGTHS, ["plain", "PACK", "layout"], [False, True])
    return zip(LENGTHS, ["plain", "PACK", "layout", "layout"], [True, False, True, False], strict=True)


@pytest.mark.parametrize(("lengths", "option", "tma"), [*later_value_cases()])
def test_under_a_causal_mask_a_value_reaches_only_the_rows_from_its_own_on(device, lengths, option, tma):
    draw, size = random.Random(str((lengths, option, tma))), 300 if HAS_GPU else 40
    dtype, group = torch.float16 if tma else torch.bfloat16, 3 if option == "PACK" else 1
    options, first = {"causal": True, "scale": -0.1 if option == "PACK" else None}, 3 if "packed" in lengths else 0
    if first:
        options["cu_seqlens"] = bounds_of([size], device, start=first)
    if "padded" in lengths:
        options["seqused"] = torch.tensor([size - 2], device=device)
    if option == "layout":
        block = 128 if HAS_GPU else 16
        options |= {"layout": torch.tensor([[[1, 0, 0], [1, 1, 0], [1, 0, 1]]]), "block": block}
    rows, depth = (first + size,) if first else (1, size), draw.choice([64, 128]) if HAS_GPU else 64
    q, k, v = operands(*rows, heads=group, group=group, depth=depth, dtype=dtype, device=device)
    spoilt, late = v.clone(), size - 6
    expected = plain_attention(q, k, v, **options)
    for key, column, value in [
        (5, 0, torch.nan),
        (9, 17, torch.inf),
        (late, 17, torch.nan),
        (late, 63, -torch.inf),
        (late + 2, 63, torch.inf),
    ]:
        spoilt[..., first + key, :, column] = value
        expected[..., first + key : first + size - 2 * ("padded" in lengths), :, column] += value
    configs = ATTENTION.configs(request_of(q, k, v, **options).shape())
    configs = [each for each in configs if (each["TMA"], each["PACK"]) == (tma, option == "PACK")]
    config = draw.choice([each for each in configs if HAS_GPU or each["TILE_M"] == (16 if option == "layout" else 64)])
    found, is_finite = attention(q, k, spoilt, **options, config=config), expected.isfinite()
    torch.testing.assert_close(found[~is_finite].float(), expected[~is_finite], equal_nan=True)
    assert_attends(found[is_finite], expected[is_finite], config)


def test_a_layout_row_longer_than_a_word(device):
    q, k, v = operands(1, 130 * 16, heads=1, device=device)
    layout = torch.zeros(1, 130, 130, dtype=torch.uint8, device=device)
    layout[0, 0, [0, 31, 32, 63, 64, 127, 129]] = layout[0, 1, 128] = 1
    options = {"layout": layout, "block": 16}
    assert_attends(attention(q, k, v, **options), plain_attention(q, k, v, **options))


def test_blocks_beyond_a_packed_batchs_layout_are_excluded(device):
    x, options = operands(40, heads=1, device=device), {"layout": torch.ones(1, 2, 2), "block": 16}
    options["cu_seqlens"] = bounds_of([40], device)
    assert_attends(poisoned(attention, *x, **options), plain_attention(*x, **options))


@pytest.mark.parametrize("config", [None, TMA], ids=["default", "TMA"])
def test_any_strides(device, config):
    fused = torch.randn(1, 70, 3, 2, 130, device=device).half()
    q, k, v = fused[..., :64].unbind(2)
    for x in [
        (q, k, v),
        (
            fused[:, :, 0, :, 1::2][..., :64],
            k.contiguous().transpose(1, 2).contiguous().transpose(1, 2),
            v.contiguous(),
        ),
        (q, k.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2), v[:, :, :1].expand_as(v)),
    ]:
        assert_attends(attention(*x, causal=True, config=config), plain_attention(*x, causal=True))


def test_extreme_scores(device):
    q, k, v = operands(1, 70, heads=1, device=device)
    assert_attends(attention(q, k, v, causal=True, scale=0), plain_attention(q, k, v, True, 0.0))
    # Every score lies far below zero, where exp underflows.
    q, k = q.abs() + 8, -k.abs() - 8
    assert_attends(attention(q, k, v), plain_attention(q, k, v))


@pytest.mark.parametrize("schedule", ["varlen_lpt", "persistent"])
def test_wrong_lengths_touch_nothing_outside_the_tensors(device, schedule):
    memory = torch.full((3, 400, 1, 64), torch.nan, dtype=torch.float16, device=device)
    x, config = memory[:, 150:200].normal_(), TMA | {"schedule": schedule}
    small = config | {"TILE_M": 16, "TILE_N": 16, "num_warps": 1, "schedule": "varlen"}
    found = poisoned(attention, *x, cu_seqlens=torch.tensor([-100, 20, 2**40], device=device), config=small)
    assert_attends(found, plain_attention(*x, cu_seqlens=bounds_of([20, 30], device)))
    found = attention(*x, cu_seqlens=torch.tensor([0, 300, -300, 50], device=device), config=config)
    assert_attends(found, plain_attention(*x, cu_seqlens=bounds_of([50], device)))
    found = attention(*x[:, None], seqused=torch.tensor([2**40], device=device), config=config)
    assert_attends(found, plain_attention(*x[:, None]))


def test_empty_inputs(device):
    for rows, heads in [((0, 5), 2), ((2, 0), 2), ((2, 5), 0)]:
        assert attention(*operands(*rows, heads=heads, device=device)).shape == (*rows, heads, 64)
    for lengths in ([], [0, 0]):
        assert poisoned(attention, *operands(5, device=device), cu_seqlens=bounds_of(lengths, device)).eq(0).all()


def test_tuning_inputs_are_looked_up_as_their_own_shape(device, monkeypatch):
    looked_up = []
    monkeypatch.setattr(operator, "launch", lambda _, shape, *__: looked_up.append(shape))
    sizes = {"batch": [1, 5], "heads": [4], "seqlen": [1, 37], "headdim": [64], "causal": [True], "dtype": ["bf16"]}
    grid = {**sizes, "group": [1, 2], "lengths": ["equal", "padded", "packed"], "block": [0, 16]}
    for shape in map(ATTENTION.spec.shape, grids.expand([grid])):
        (request,) = ATTENTION.make_inputs(shape, device)
        attention(*request[:3], **dict(zip(request._fields[3:], request[3:], strict=True)))
        assert list(looked_up[-1].items()) == list(shape.items())


def test_under_torch_compile_one_graph_serves_every_length(device):
    def call(q, k, v, cu_seqlens, layout):
        return attention(q, k, v, causal=True, cu_seqlens=cu_seqlens, layout=layout, block=64, config=TMA)

    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths, stance in [([5, 6], "default"), ([70, 3, 4], "fail_on_recompile")]:
        x = *operands(sum(lengths), device=device), bounds_of(lengths, device), torch.ones(1, 7, 7, device=device)
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(*x), call(*x))
    torch.library.opcheck(torch.ops.tiletune.attention, (*request_of(*operands(1, 3, device=device)), None))


def test_a_gradient_is_refused_and_not_lost(device):
    q, k, v = operands(1, 3, group=2, device=device)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward only"):
        attention(q, forward_ad.make_dual(k, k), v)
    for function in (attention, torch.compile(attention, fullgraph=True, backend="aot_eager")):
        found = function(q, k, v.requires_grad_())
        assert_attends(found, plain_attention(q, k, v.detach()))
        with pytest.raises(NotImplementedError, match="forward only"):
            found.sum().backward()


def test_bad_arguments_are_named(device):
    q, k, v = operands(2, 20, heads=4, group=2, device=device)
    lengths, layout = torch.ones(3, dtype=torch.int32, device=device), torch.ones(1, 1, 1)
    for x, options, message in [
        ((q.float(), k, v), {}, "q has dtype"),
        ((q, k, v.bfloat16()), {}, "v has dtype"),
        ((q[0], k[0], v[0]), {}, r"q must have shape \[batch"),
        ((q, k, v), {"cu_seqlens": lengths}, r"\[total, heads, headdim\] with cu_seqlens"),
        ((q[..., :32], k[..., :32], v[..., :32]), {}, "head size 32"),
        ((q, k[:, :9], v[:, :9]), {}, "k has shape"),
        ((q, k, v[:, :, :1]), {}, "v must have k's shape"),
        ((q[:, :, :3], k, v), {}, "2 heads, which must divide q's 3"),
        ((q, k.to("meta"), v), {}, "k is on device meta"),
        ((q, k, v), {"scale": 1e39}, "scale must be finite"),
        ((q, k, v), {"seqused": lengths}, r"seqused must have shape \[2\]"),
        ((q[0], k[0], v[0]), {"cu_seqlens": lengths[:0]}, r"cu_seqlens must have shape \[batch \+ 1\]"),
        ((q[0], k[0], v[0]), {"cu_seqlens": lengths.float()}, "cu_seqlens has dtype"),
        ((q, k, v), {"layout": layout, "block": 24}, "block must be one of"),
        ((q, k, v), {"layout": layout, "block": 16}, r"layout must have shape \[4 or 1, 2, 2\]"),
        ((q, k, v), {"layout": layout.to(torch.float8_e5m2)}, "layout has dtype"),
        ((q, k, v), {"layout": 2 * layout}, "0 and 1"),
        ((q, k, v), {"layout": torch.ones(1, 2, 2), "block": 16, "config": TMA}, "not a config"),
    ]:
        with pytest.raises(ValueError, match=message):
            attention(*x, **options)
    for options in ({"scale": "1"}, {"seqused": [1, 2]}, {"layout": [[[1]]]}):
        with pytest.raises(TypeError, match=next(iter(options))):
            attention(q, k, v, **options)


@pytest.mark.gpu
def test_a_graph_follows_new_lengths_and_layouts_and_holds_little_but_the_result(device):
    x, graph = operands(6000, heads=4, group=2, device=device), torch.cuda.CUDAGraph()
    options = {"cu_seqlens": bounds_of([3000, 3000], device), "causal": True, "block": 64}
    options["layout"] = torch.ones(4, 90, 90, dtype=torch.bool, device=device)
    with torch.cuda.graph(graph):
        replayed = attention(*x, **options, config=TMA)
        with pytest.raises(ValueError, match="layout is on the CPU"):
            attention(*x, **options | {"layout": torch.ones(4, 90, 90)})
    options["cu_seqlens"].copy_(bounds_of([5001, 70], device, start=9))
    options["layout"].bernoulli_(0.3)
    graph.replay()
    assert_attends(replayed, plain_attention(*x, **options))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    size = attention(*x, **options).nbytes
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before == size + 4 * 3


@pytest.mark.gpu
@pytest.mark.parametrize("config", [None, TMA | {"schedule": "single"}], ids=["default", "TMA"])
def test_more_than_2_to_the_31_elements_and_65535_sequences(device, config):
    if torch.cuda.get_device_properties(device).total_memory < 32 * 2**30:
        pytest.skip("needs 32 GiB of GPU memory")
    x = torch.empty(70_000, 64, 4, 128, dtype=torch.float16, device=device).normal_()
    expected = plain_attention(*[x[-2:]] * 3, causal=True, scale=0.02)
    for each in (config, SPECIALISED):
        assert_attends(attention(x, x, x, causal=True, scale=0.02, config=each)[-2:], expected)
    x, bounds = x.flatten(0, 1), torch.arange(70_001, device=device) * 64
    found = attention(x, x, x, causal=True, scale=0.02, cu_seqlens=bounds, config=config)
    assert_attends(found[-128:], expected.flatten(0, 1))
