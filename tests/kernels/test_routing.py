import gzip
import json
import random
from pathlib import Path

import pytest
import torch

from tests.kernels.common import DTYPES, SEEDS, assert_same_leaves, poisoned, rounding, sample_configs
from tiletune.kernels.routing import (
    compute_expt_data,
    compute_expt_data_torch,
    routing,
    routing_from_bitmatrix,
    routing_torch,
)
from tiletune.kernels.routing.launcher import launch_routing
from tiletune.kernels.routing.outputs import assemble
from tiletune.kernels.routing.request import logits_request
from tiletune.kernels.routing.tuning import ROUTING

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# Outputs of `triton_kernels.routing`, on logits with many ties.
VECTORS = json.loads(gzip.decompress((Path(__file__).parents[1] / "data" / "routing.json.gz").read_bytes()))
ONE_LAUNCH = {"LAUNCHES": 1, "num_warps": 8}
TWO_LAUNCHES = {"LAUNCHES": 2, "BLOCK": 32, "num_warps": 4, "PLACE_WARPS": 2}
THREE_LAUNCHES = {"LAUNCHES": 3, "BLOCK": 16, "num_warps": 2, "PLACE_WARPS": 4, "SORT": False}
EXAMPLE = [[1.0, 3, 2, 0], [5, 5, 5, 5], [0, 1, 0, 4]]


def launched(config, logits, k, sm_first=False, expt_indx=None, simulated_ep=1, n_rows=None):
    """Past the constraints, which offer each algorithm only at the sizes where it can win."""
    request = logits_request(logits, k, sm_first, expt_indx, simulated_ep, n_rows)
    return assemble(poisoned(launch_routing, config, request), k, request.busiest())


def every_way(logits, k, **options):
    """The reference's result, the public function's, then each algorithm's."""
    yield routing_torch(logits, k, **options)
    yield poisoned(routing, logits, k, **options)
    if logits.shape[1] <= 256 and k <= 8:
        for config in [TWO_LAUNCHES, THREE_LAUNCHES, *[ONE_LAUNCH] * (len(logits) <= 32)]:
            yield launched(config, logits, k, **options)


def gradient(function, scores, incoming, *arguments, **options):
    scores = scores.detach().requires_grad_()
    gates = function(scores, *arguments, **options)[0].gate_scal
    return poisoned(torch.autograd.grad, gates, scores, incoming)[0]


def assert_all_agree(logits, k, **options):
    expected, *results = every_way(logits, k, **options)
    for result in results:
        assert_same_leaves(result, expected)
    return expected


@pytest.mark.parametrize("case", VECTORS, ids=range(len(VECTORS)))
def test_recorded_outputs_of_the_peer(device, case):
    options, expected = dict(case["options"]), case["expected"]
    if "expt_indx" in options:
        options["expt_indx"] = torch.tensor(options["expt_indx"], device=device)
    for data, gather, scatter in every_way(torch.tensor(case["logits"], device=device), case["k"], **options):
        assert gather.src_indx.tolist() == scatter.dst_indx.tolist() == expected["src_indx"]
        assert gather.dst_indx.tolist() == scatter.src_indx.tolist() == expected["dst_indx"]
        assert data.expt_hist.tolist() == data.expt_data.hist.tolist() == expected["hist"]
        assert data.expt_data.token_offs_raw.tolist() == expected["token_offs_raw"]
        used = len(expected["gate_scal"])
        assert data.gate_scal[:used].tolist() == pytest.approx(expected["gate_scal"], abs=2e-6)
        assert not data.gate_scal[used:].any()
        for name in ("token_offs_pad", "block_pid_map"):
            for height, table in expected[name].items():
                assert getattr(data.expt_data, name)[int(height)].tolist() == table


def test_given_experts_with_simulated_parallelism(device):
    logits = torch.tensor(EXAMPLE, device=device)
    ids = torch.tensor([[3, 0], [2, 1], [1, 0]], device=device, dtype=torch.int16)
    for data, gather, _ in every_way(logits, 2, expt_indx=ids, simulated_ep=2):
        assert gather.src_indx.tolist() == [0, 5, 2, 4, -1, -1]
        assert gather.dst_indx.tolist() == [0, -1, 2, -1, 3, 1]
        assert data.gate_scal.tolist() == pytest.approx([0.7311, 0.2689, 0.5, 0.7311, 0, 0], abs=1e-4)
        assert (data.n_expts_tot, data.n_expts_act, data.n_blocks(50, 16)) == (2, 2, 5)


def random_case(seed, device):
    """Logits on a coarse grid, so that many tie."""
    chance = random.Random(seed)
    parts, dtype = chance.choice([1, 1, 2, 3]), DTYPES[seed % 3]
    tokens = chance.randint(1, chance.choice([4, 70, 3000 if device.type == "cuda" else 70]))
    experts = parts * chance.randint(1, chance.choice([6, 50]))
    k = chance.randint(1, min(experts, 9))
    logits = (torch.randint(-6, 6, (2 * tokens, experts + 1), device=device) / 2).to(dtype)
    logits = chance.choice([logits[::2, 1:].contiguous(), logits[::2, 1:], logits[::2, 1:].T.contiguous().T])
    options = {"sm_first": seed % 2 == 1, "simulated_ep": parts}
    if seed % 4 >= 2:
        ids = torch.randint(-1, experts + 1, (k, tokens), device=device).T
        options["expt_indx"] = ids.to(chance.choice([torch.int16, torch.int32, torch.int64]))
    if chance.random() < 0.5:
        n_rows = chance.randint(0, tokens + 1)
        logits[n_rows:] = torch.nan
        options["n_rows"] = chance.choice([n_rows, torch.tensor([n_rows], dtype=torch.int32, device=device)])
    return logits, k, options


@pytest.mark.parametrize("seed", SEEDS)
def test_any_sizes_strides_ties_options_and_configs(device, seed):
    torch.manual_seed(seed)
    logits, k, options = random_case(seed, device)
    expected = routing_torch(logits, k, **options)
    axes = {"tokens": len(logits), "experts": logits.shape[1], "topk": k, "dtype": logits.dtype}
    for config in sample_configs(ROUTING, 1, **axes):
        assert_same_leaves(poisoned(routing, logits, k, **options, config=config), expected)
    assert_same_leaves(launched(THREE_LAUNCHES | {"BLOCK": 32}, logits, k, **options), expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_gradient_matches_autograd_of_the_reference(device, seed):
    torch.manual_seed(seed)
    logits, k, options = random_case(seed, device)
    incoming = torch.randn(len(logits) * k, device=device).to(logits.dtype)
    found, expected = (gradient(each, logits, incoming, k, **options) for each in (routing, routing_torch))
    # With sm_first, autograd rounds a repeated id's summed gradient to the dtype on its way.
    is_rounded = options["sm_first"] and "expt_indx" in options
    atol = 2 * rounding(logits.dtype) if is_rounded else 2e-6
    torch.testing.assert_close(found, expected, rtol=rounding(logits.dtype), atol=atol)
    assert not found[int(options.get("n_rows", len(logits))) :].any()


@pytest.mark.parametrize("function", [routing, routing_torch])
def test_a_known_gradient(device, function):
    found = gradient(function, torch.tensor(EXAMPLE, device=device), torch.arange(1.0, 7, device=device), 2)
    expected = [[0, -0.5898, 0.5898, 0], [-0.5, 0.5, 0, 0], [0, -0.0904, 0, 0.0904]]
    torch.testing.assert_close(found.cpu(), torch.tensor(expected), rtol=0, atol=1e-4)


def test_sorted_stores_and_a_scan_in_several_steps(device, monkeypatch):
    _ = ROUTING.build  # It is hashed once, so before the change.
    monkeypatch.setattr("tiletune.kernels.routing.launcher.SCAN_WARPS", 1)
    monkeypatch.setattr("tiletune.kernels.routing.launcher.LONGEST_RUN", 2)
    logits = torch.randn(37, 11, device=device)
    result = launched(THREE_LAUNCHES | {"BLOCK": 4, "SORT": True}, logits, 3, n_rows=35)
    assert_same_leaves(result, routing_torch(logits, 3, n_rows=35))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_routers_own_picks_are_sorted_with_their_weights_unchanged(device, dtype):
    weights = torch.tensor([[0.5, 7, 1], [-2, 0.25, 3]], device=device, dtype=dtype).T
    ids = torch.tensor([[3, 0], [-1, 3], [1, 1]], device=device, dtype=torch.int16)
    data, gather, _ = poisoned(routing_from_bitmatrix, None, weights, ids, 4, 2)
    assert (gather.src_indx.tolist(), gather.dst_indx.tolist()) == ([1, 4, 5, 0, 3, -1], [3, 0, -1, 4, 1, 2])
    assert (data.gate_scal.tolist(), data.expt_hist.tolist()) == ([-2, 1, 3, 0.5, 0.25, 0], [1, 2, 0, 2])
    assert_same_leaves(data.expt_data, compute_expt_data_torch(data.expt_hist, 4, 6))
    incoming = torch.arange(1, 7, device=device, dtype=dtype)
    found = gradient(lambda scores: routing_from_bitmatrix(None, scores, ids, 4, 2), weights, incoming)
    assert found.tolist() == [[4, 1], [0, 5], [2, 3]]


def test_its_own_picks_give_what_routing_gave(device):
    logits = torch.randn(301, 40, device=device)
    values, ids = logits.topk(6)
    ids, order = ids.sort()
    found = poisoned(routing_from_bitmatrix, None, values.softmax(1).gather(1, order), ids, 40, 6)
    assert_same_leaves(found, routing_torch(logits, 6))


@pytest.mark.parametrize(("experts", "k"), [(160, 6), (384, 6), (64, 64), (1, 1), (32767, 2), (9000, 33)])
def test_unusual_expert_counts(device, experts, k, monkeypatch):
    if device.type == "cpu":
        _ = ROUTING.build  # It is hashed once, so before the change.
        monkeypatch.setattr("tiletune.kernels.routing.launcher.MOST_SCANNERS", 2)
    logits = torch.randn(3, experts, device=device).half()
    assert_all_agree(logits, k)
    assert_all_agree(logits, k, expt_indx=torch.randint(max(experts - 5, 0), experts, (3, k), device=device))
    found, expected = (
        gradient(each, logits, logits[0, :1] + torch.arange(3 * k).to(logits) / 64, k)
        for each in (routing, routing_torch)
    )
    torch.testing.assert_close(found, expected, rtol=rounding(logits.dtype), atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_pattern_ranks_against_its_neighbours(device, dtype):
    patterns = torch.arange(-(2**15), 2**15, device=device).short()
    if device.type == "cpu":
        patterns = patterns[((patterns & 0x7F) < 2) | ((patterns & 0x7F) == 0x7F)]
    logits = torch.stack([patterns + 1, patterns, patterns ^ -(2**15), patterns - 1], dim=1).view(dtype)
    for k in (1, 3):
        assert torch.equal(routing(logits, k)[1].src_indx, routing_torch(logits, k)[1].src_indx)


@pytest.mark.parametrize("dtype", DTYPES)
def test_nan_ranks_lowest_and_zeros_tie(device, dtype):
    nan, inf = torch.nan, torch.inf
    rows = [[nan] * 5, [-inf] * 5, [nan, -inf, -nan, 1, nan], [-0.0, -1, -0.0, 0.0, 0.0], [-3, -2, -1, -4, -1]]
    data, gather, _ = assert_all_agree(torch.tensor(rows, device=device).to(dtype), 2)
    experts_by_position = torch.repeat_interleave(data.expt_hist.long())
    assert experts_by_position[gather.dst_indx.long()].tolist() == [0, 1, 0, 1, 1, 3, 0, 2, 2, 4]


def rows_whose_probabilities_tie(dtype):
    """Each with its two largest logits' ids. Ranking the rounded probabilities would pick a lower id."""
    inf, tiny = torch.inf, torch.finfo(dtype).tiny
    return [
        ([-inf, -inf, 200, 1, -inf], [2, 3]),
        ([-300, -200, -250, 0, -150], [3, 4]),
        ([0, tiny, -tiny, 3 * tiny, 2 * tiny], [3, 4]),
        ([-tiny, 0, 4, -1, tiny], [2, 4]),
        ([torch.nan, 1, -inf, 3, 2], [3, 4]),
        ([0, 1, 2, inf, -1], [2, 3]),
    ]


@pytest.mark.parametrize("dtype", DTYPES)
def test_softmax_first_ranks_logits_and_not_rounded_probabilities(device, dtype):
    rows, picks = zip(*rows_whose_probabilities_tie(dtype), strict=True)
    logits, ids = torch.tensor(rows, device=device, dtype=dtype), torch.tensor(picks, device=device)
    weights = logits.double().softmax(1).gather(1, ids).flatten().to(dtype)
    for data, gather, _ in every_way(logits, 2, sm_first=True):
        positions = gather.dst_indx.long()
        assert torch.repeat_interleave(data.expt_hist.long())[positions].tolist() == ids.flatten().tolist()
        torch.testing.assert_close(data.gate_scal[positions], weights, rtol=rounding(dtype), atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("function", [routing, routing_torch])
def test_softmax_first_gives_the_gradient_to_the_largest_logits(device, dtype, function):
    rows, picks = zip(*rows_whose_probabilities_tie(dtype)[:4], strict=True)
    logits, ids = torch.tensor(rows, device=device, dtype=dtype), torch.tensor(picks, device=device)
    exact, incoming = logits.double().requires_grad_(), torch.arange(1, 9, device=device, dtype=dtype)
    gates = exact.softmax(1).gather(1, ids).flatten()[ids.flatten().argsort(stable=True)]
    (expected,) = torch.autograd.grad(gates, exact, incoming.double())
    found = gradient(function, logits, incoming, 2, sm_first=True)
    torch.testing.assert_close(found, expected.to(dtype), rtol=rounding(dtype), atol=2e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_softmax_first_changes_no_pick_of_a_wide_and_confident_router(device, dtype):
    logits = (100 * torch.randn(9, 160, device=device) - 500).to(dtype)
    logits[:, :7] = -torch.inf
    _, gather, _ = assert_all_agree(logits, 6, sm_first=True)
    assert torch.equal(gather.src_indx, routing_torch(logits, 6)[1].src_indx)


def test_a_lazily_negated_view(device):
    logits = torch.randn(3, 6, dtype=torch.complex64, device=device).conj().imag
    assert_same_leaves(routing(logits, 2), routing_torch(logits, 2))


def test_zero_tokens(device):
    logits = torch.empty(0, 6, device=device)
    result = poisoned(routing, logits, 2)
    assert_same_leaves(result, routing_torch(logits, 2))
    assert result[0].expt_data.token_offs_raw.tolist() == [0] * 7
    assert gradient(routing, logits, logits.flatten(), 2).shape == (0, 6)


@pytest.mark.parametrize("function", [compute_expt_data, compute_expt_data_torch])
def test_tables_of_a_histogram(device, function):
    tables = function(torch.tensor([17, 0, 33], device=device), 3, 50)
    assert tables.token_offs_raw.tolist() == [0, 17, 17, 50]
    assert tables.token_offs_pad[16].tolist() == [0, 2, 2, 5]
    assert tables.block_pid_map[16].tolist() == [0, 65536, 2, 65538, 131074]
    assert tables.block_pid_map[32].tolist() == [0, 2, 65538, -1, -1]
    assert function(None, 3, 50).token_offs_pad is None


def test_a_histogram_of_more_slots_than_declared_writes_no_map_over_another(device):
    tables = poisoned(compute_expt_data, torch.tensor([900, 0, 33], device=device), 3, 50)
    assert [each.tolist() for each in tables.block_pid_map.values()] == [[65536 * i for i in range(5)]] * 4


def test_a_tile_map_that_could_overflow_is_left_out(device):
    busiest = 524_289 if device.type == "cuda" else 65
    hist = torch.tensor([3, busiest, 0], device=device)
    tables = poisoned(compute_expt_data, hist, 3, 524_292)
    assert 16 not in tables.block_pid_map
    assert tables.block_pid_map[32][1 + busiest // 32] == 65536 * (busiest // 32) + 1
    assert_same_leaves(tables, compute_expt_data_torch(hist, 3, 524_292))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_expts_act": 0}, "n_expts_act"),
        ({"n_expts_act": 7}, "n_expts_act must be from 1 to 6"),
        ({"simulated_ep": 4}, "simulated_ep"),
        ({"n_rows": -1}, "n_rows"),
        ({"expt_indx": torch.zeros(3, 1, dtype=torch.int32)}, r"expt_indx must have shape \(3, 2\)"),
        ({"expt_indx": torch.zeros(3, 2)}, "integer dtype"),
        ({"expt_indx": torch.zeros(3, 2, dtype=torch.int32, device="meta")}, "device meta"),
    ],
)
def test_bad_arguments_are_named(device, arguments, message):
    with pytest.raises(ValueError, match=message):
        routing(torch.randn(3, 6, device=device), **{"n_expts_act": 2, **arguments})


def test_bad_picks_and_types_are_named(device):
    weights, ids = torch.rand(3, 2, device=device), torch.zeros(3, 2, dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match=r"expt_scal must have shape \[tokens, 3\]"):
        routing_from_bitmatrix(None, weights, ids, 4, 3)
    with pytest.raises(ValueError, match=r"expt_indx must have shape \(3, 2\)"):
        routing_from_bitmatrix(None, weights, ids[:2], 4, 2)
    with pytest.raises(TypeError, match="expt_indx must be a tensor"):
        routing_from_bitmatrix(None, weights, None, 4, 2)
    with pytest.raises(TypeError, match="n_expts_act must be an integer, not float"):
        routing(weights, 1.0)
    with pytest.raises(ValueError, match="logits is on device meta"):
        routing(weights.to("meta"), 1)
