import gzip
import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.common import DTYPES, assert_same_leaves, poisoned
from tiletune.kernels.routing import compute_expt_data, compute_expt_data_torch, routing, routing_torch
from tiletune.kernels.routing.tuning import ROUTING

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# Outputs of `triton_kernels.routing`, on logits with many ties.
VECTORS = json.loads(gzip.decompress((Path(__file__).parents[1] / "data" / "routing.json.gz").read_bytes()))
ONE_LAUNCH = {"LAUNCHES": 1, "num_warps": 16}
TWO_LAUNCHES = {"LAUNCHES": 2, "BLOCK": 16, "num_warps": 4, "PLACE_WARPS": 4, "num_stages": 1}
THREE_LAUNCHES = {"LAUNCHES": 3, "BLOCK": 8, "num_warps": 4, "PLACE_WARPS": 4}
ALGORITHMS = [ONE_LAUNCH, TWO_LAUNCHES, THREE_LAUNCHES]


def every_way(logits, k, **options):
    """The reference's result, then that of each algorithm that suits the shape."""
    shape = ROUTING.spec.shape({"tokens": len(logits), "experts": logits.shape[1], "topk": k, "dtype": logits.dtype})
    yield routing_torch(logits, k, **options)
    for config in [config for config in ALGORITHMS if ROUTING.allows(config, shape)] or [None]:
        yield poisoned(routing, logits, k, **options, config=config)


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
    logits = torch.tensor([[1.0, 3, 2, 0], [5, 5, 5, 5], [0, 1, 0, 4]], device=device)
    ids = torch.tensor([[3, 0], [2, 1], [1, 0]], device=device, dtype=torch.int16)
    for data, gather, _ in every_way(logits, 2, expt_indx=ids, simulated_ep=2):
        assert gather.src_indx.tolist() == [0, 5, 2, 4, -1, -1]
        assert gather.dst_indx.tolist() == [0, -1, 2, -1, 3, 1]
        assert data.gate_scal.tolist() == pytest.approx([0.7311, 0.2689, 0.5, 0.7311, 0, 0], abs=1e-4)
        assert (data.n_expts_tot, data.n_expts_act, data.n_blocks(50, 16)) == (2, 2, 5)


@settings(max_examples=20)
@given(data=st.data())
def test_any_sizes_strides_and_options(device, data):
    parts = data.draw(st.sampled_from([1, 1, 2]))
    tokens, experts = data.draw(st.integers(1, 70)), parts * data.draw(st.integers(1, 40))
    k, dtype = data.draw(st.integers(1, min(experts, 7))), data.draw(st.sampled_from(DTYPES))
    logits = (torch.randint(-6, 6, (tokens, experts), device=device) / 2).to(dtype)
    if data.draw(st.booleans()):
        logits = logits.T.contiguous().T
    options = {"sm_first": data.draw(st.booleans()), "simulated_ep": parts}
    if data.draw(st.booleans()):
        options["expt_indx"] = torch.randint(-1, experts + 1, (tokens, k), device=device)
        options["expt_indx"][:, -1].clamp_(0, experts - 1)
    n_rows = data.draw(st.none() | st.integers(0, tokens + 1))
    as_tensor = n_rows is not None and data.draw(st.booleans())
    options["n_rows"] = torch.tensor([n_rows], dtype=torch.int32, device=device) if as_tensor else n_rows
    assert_all_agree(logits, k, **options)


@pytest.mark.parametrize(("experts", "k"), [(160, 6), (384, 6), (64, 64), (1, 1), (32767, 2)])
def test_unusual_expert_counts(device, experts, k, monkeypatch):
    if device.type == "cpu" and experts > 1024:
        # The interpreter would take a minute over 8,192 narrow programs.
        _ = ROUTING.build  # It is hashed once, so before the change.
        monkeypatch.setattr("tiletune.kernels.routing.launcher.SCAN_COLUMNS", 128)
    assert_all_agree(torch.randn(5, experts, device=device).half(), k)


@pytest.mark.parametrize("dtype", DTYPES)
def test_nan_ranks_lowest_and_zeros_tie(device, dtype):
    nan, inf = torch.nan, torch.inf
    rows = [[nan] * 5, [-inf] * 5, [nan, -inf, -nan, 1, nan], [-0.0, -1, -0.0, 0.0, 0.0], [-3, -2, -1, -4, -1]]
    data, gather, _ = assert_all_agree(torch.tensor(rows, device=device).to(dtype), 2)
    experts_by_position = torch.repeat_interleave(data.expt_hist.long())
    assert experts_by_position[gather.dst_indx.long()].tolist() == [0, 1, 0, 1, 1, 3, 0, 2, 2, 4]


def test_zero_tokens(device):
    logits = torch.empty(0, 6, device=device)
    result = poisoned(routing, logits, 2)
    assert_same_leaves(result, routing_torch(logits, 2))
    assert result[0].expt_data.token_offs_raw.tolist() == [0] * 7


@pytest.mark.parametrize("function", [compute_expt_data, compute_expt_data_torch])
def test_tables_of_a_histogram(device, function):
    tables = function(torch.tensor([17, 0, 33], device=device), 3, 50)
    assert tables.token_offs_raw.tolist() == [0, 17, 17, 50]
    assert tables.token_offs_pad[16].tolist() == [0, 2, 2, 5]
    assert tables.block_pid_map[16].tolist() == [0, 65536, 2, 65538, 131074]
    assert tables.block_pid_map[32].tolist() == [0, 2, 65538, -1, -1]
    assert function(None, 3, 50).token_offs_pad is None


def test_a_tile_map_that_could_overflow_is_left_out(device):
    hist = torch.tensor([3, 524_289, 0], device=device)
    tables = poisoned(compute_expt_data, hist, 3, 524_292)
    assert 16 not in tables.block_pid_map
    assert tables.block_pid_map[32][16385] == 65536 * 16384 + 1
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
