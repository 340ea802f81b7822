import gzip
import itertools
import json
import runpy
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.backends.compiler import BaseBackend
from triton.runtime.interpreter import InterpreterBuilder
from triton.runtime.jit import native_specialize_impl

from tests.conftest import HAS_GPU
from tiletune.kernels.schedulers import KINDS, make_schedule, trace
from tiletune.kernels.schedulers.totals import block_totals
from tiletune.kernels.schedulers.tracing import record_items

RECORDED = json.loads(gzip.decompress((Path(__file__).parents[1] / "data" / "schedulers.json.gz").read_bytes()))
KEYS = {"seqlen_k": 4, "headdim": 1, "element_size": 1, "tile_shape_mn": (4, 2)}
# On a GPU a program is cheap.
MOST = 40 if HAS_GPU else 3


def items_of(programs):
    return [item for program in programs for item in program]


def every_tile(blocks, heads):
    return sorted((block, head, batch) for batch, n in enumerate(blocks) for block in range(n) for head in range(heads))


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case["kind"])
def test_the_order_is_flash_attentions(case):
    assert trace(case["kind"], **case["arguments"]) == [list(map(tuple, program)) for program in case["expected"]]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=200 if HAS_GPU else 8)
@given(st.integers(1, MOST), st.integers(1, MOST), st.integers(1, MOST), st.integers(1, 2 * MOST), st.integers(0, 99))
def test_every_tile_is_visited_once(kind, blocks, heads, batches, programs, l2_bytes):
    sizes = {"num_block": blocks, "num_head": heads, "num_batch": batches}
    found = trace(kind, **sizes, **KEYS, sm_count=programs, l2_bytes=l2_bytes)
    assert sorted(items_of(found)) == every_tile([blocks] * batches, heads)
    tiles = blocks * heads * batches
    assert len(found) == (min(tiles, programs) if kind.startswith("persistent") else tiles)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=200 if HAS_GPU else 8)
@given(
    st.lists(st.integers(0, 2 * MOST), min_size=1, max_size=MOST + 1),
    st.integers(1, MOST),
    st.sampled_from([1, 3]),
    st.integers(0, 99),
    st.booleans(),
)
def test_every_tile_of_a_ragged_batch_is_visited_once(kind, lengths, heads, packed, l2_bytes, is_cumulative):
    named = {"cu_seqlens": [*itertools.accumulate(lengths, initial=5)]} if is_cumulative else {"seqused": lengths}
    sizes = {"num_head": heads, "num_batch": len(lengths), "qhead_per_kvhead": packed}
    found = trace(kind, **sizes, **named, **KEYS, sm_count=5, l2_bytes=l2_bytes)
    assert sorted(items_of(found)) == every_tile([-(-length * packed // 4) for length in lengths], heads)


def test_persistent_lpt_deals_the_lpt_order_back_and_forth():
    sizes = {"num_block": 4, "num_head": 2, **KEYS, "l2_bytes": 16}
    order = items_of(trace("lpt", **sizes))
    assert order[:3] == [(3, 0, 0), (3, 1, 0), (2, 0, 0)]
    dealt = [[order[tile] for tile in tiles] for tiles in [(0, 5, 6), (1, 4, 7), (2, 3)]]
    assert trace("persistent", lpt=True, sm_count=3, **sizes) == dealt


def test_seqused_takes_precedence_and_wrong_lengths_stay_in_range():
    assert trace("varlen", cu_seqlens=[0, 8, 16], seqused=[0, 1], **KEYS) == [[(0, 0, 1)]]
    wrong = trace("varlen", num_batch=3, seqused=[-9, 2**62, 2**62], total_q=5, **KEYS)
    assert items_of(wrong) == [(0, 0, 1), (1, 0, 1), (0, 0, 2)]


def test_totals_carry_over_from_chunk_to_chunk(device):
    lengths = torch.randint(0, 300, (2, 10_000), device=device).T.contiguous()[:, 0]
    expected = torch.nn.functional.pad(((3 * lengths + 63) // 64).cumsum(0), (1, 0)).int()
    assert torch.equal(block_totals(lengths, len(lengths), 300, 3, 64, 2**30), expected)


@pytest.mark.skipif(HAS_GPU, reason="counts the interpreter's loads")
def test_finding_a_sequence_reads_a_logarithmic_number_of_totals(device, monkeypatch):
    def elements_read(batches):
        lengths = torch.ones(batches, dtype=torch.int32)
        state = make_schedule("varlen", device, num_batch=batches, seqused=lengths, total_q=batches, **KEYS).state
        sizes.clear()
        record_items[(1,)](state, torch.empty(1, dtype=torch.int32), torch.empty(3, dtype=torch.int32), 1)
        return sum(sizes)

    sizes, load = [], InterpreterBuilder.create_masked_load
    monkeypatch.setattr(
        InterpreterBuilder,
        "create_masked_load",
        lambda self, pointers, *rest: (sizes.append(pointers.data.size), load(self, pointers, *rest))[1],
    )
    assert elements_read(2**13) - elements_read(2**3) == 10


def test_sizes_call_for_no_other_binary(device):
    def traits(size):
        state = make_schedule("lpt", device, num_block=size, num_head=size, num_batch=size, **KEYS).state
        return native_specialize_impl(BaseBackend, state, False, True, True)

    assert traits(1) == traits(7) == traits(16)


def test_grids(device):
    sizes = {"num_block": 5, "num_head": 3, "num_batch": 2, **KEYS}
    lengths = {"seqused": torch.tensor([9, 1], device=device), "total_q": 10, "qhead_per_kvhead": 2}
    assert make_schedule("single", device, **sizes).grid == (5, 3, 2)
    assert make_schedule("single", device, **sizes | {"num_batch": 70_000}).grid == (15 * 70_000, 1, 1)
    assert make_schedule("lpt", device, **sizes).grid == (30, 1, 1)
    assert make_schedule("persistent", device, **sizes, sm_count=4, programs_per_sm=3).grid == (12, 1, 1)
    assert make_schedule("varlen", device, **sizes, **lengths).grid == (3 * ((20 + 2 * 3) // 4), 1, 1)


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_to_do(kind):
    for sizes in ({"num_block": 0}, {"num_block": 1, "num_head": 0}, {"num_batch": 0, "seqused": []}):
        assert trace(kind, **sizes, **KEYS) == []


def test_bad_arguments_are_named(device):
    lengths = torch.ones(2, dtype=torch.int32, device=device)
    for kind, arguments, message in [
        ("fifo", {}, "one of single"),
        ("single", {}, "needs num_block"),
        ("single", {"num_block": -1}, "num_block must be at least 0"),
        ("single", {"num_block": 2**16, "num_head": 2**15}, "more than a grid holds"),
        ("lpt", {"num_block": 1, "headdim": 64}, "needs seqlen_k"),
        ("persistent", {"num_block": 1, "sm_count": 0}, "sm_count"),
        ("varlen", {"cu_seqlens": lengths}, "needs tile_shape_mn"),
        ("varlen", {"cu_seqlens": lengths, **KEYS}, "needs total_q"),
        ("varlen", {"seqused": lengths, **KEYS}, r"seqused must have shape \[1\]"),
        ("varlen", {"cu_seqlens": lengths.float(), **KEYS}, "cu_seqlens has dtype"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_schedule(kind, device, **arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_more_sequences_than_a_grids_outer_axes_hold(kind):
    lengths = torch.randint(0, 9, (70_000,))
    found = trace(kind, num_head=2, num_batch=len(lengths), seqused=lengths, **KEYS)
    assert sorted(items_of(found)) == every_tile(((lengths + 3) // 4).tolist(), 2)
    assert sorted(items_of(trace(kind, num_block=1, num_batch=70_000, **KEYS))) == every_tile([1] * 70_000, 1)


def test_the_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "scheduled_kernel.py"), run_name="__main__")
    assert len(capsys.readouterr().out.splitlines()) == len(KINDS)
    assert trace("persistent", num_block=3, sm_count=2) == [[(0, 0, 0), (2, 0, 0)], [(1, 0, 0)]]
