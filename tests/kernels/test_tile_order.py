"""A config's schedule decides the order of a built-in kernel's tiles, which no result shows."""

import pytest
import torch
import triton
import triton.language as tl

from tests.kernels.products import BANDS, PERSISTENT, ROWS, SAMPLED, WIDE, Product, assert_matches, plainly
from tests.kernels.sequences import TMA, bounds_of, operands
from tiletune.compat import direct_launch
from tiletune.kernels.attention import attention
from tiletune.kernels.schedulers import KINDS, schedule, trace
from tiletune.kernels.schedulers.items import alternating_item, count_items
from tiletune.kernels.schedulers.tracing import record_items

L2_BYTES, MULTIPROCESSORS = 2**17, 2


@pytest.fixture
def launches(monkeypatch):
    """Each launch's programs and named arguments, on a device so small that the schedules differ."""
    seen, launch = [], direct_launch.Launcher.__call__

    def recording(self, kernel, programs, arguments, *others):
        seen.append((programs, dict(zip(kernel.arg_names, arguments, strict=False))))
        launch(self, kernel, programs, arguments, *others)

    monkeypatch.setattr(direct_launch.Launcher, "__call__", recording)
    monkeypatch.setattr(schedule, "_facts", lambda device: (MULTIPROCESSORS, L2_BYTES))
    schedule.remembered_schedule.cache_clear()
    yield seen
    schedule.remembered_schedule.cache_clear()


def items_launched(launch, device):
    programs, arguments = launch
    counts = torch.empty(programs, dtype=torch.int32, device=device)
    items = counts.new_empty(programs, 32, 3)
    record_items[(programs,)](arguments["schedule"], counts, items, 32)
    return [list(map(tuple, own[:count])) for own, count in zip(items.tolist(), counts.tolist(), strict=True) if count]


@pytest.mark.parametrize(
    ("config", "together"),
    [
        (plainly(ROWS, "single"), 1),
        (plainly(ROWS, "persistent"), 1),
        (ROWS | {"L2_PARTS": 1}, 2),
        (ROWS | {"L2_PARTS": 2}, 1),
        (PERSISTENT | {"L2_PARTS": 1}, 2),
        (plainly(BANDS, "single"), 1),
        (BANDS | {"L2_PARTS": 1}, 2),
    ],
    ids=str,
)
def test_a_dense_result_follows_the_schedule_longest_rows_first(device, launches, config, together):
    """A column of tiles reads 256 x 128 halves, which is half of this L2."""
    product = Product("dsd", layout=torch.ones(1, 4, 4).tril(), block=64, device=device)
    a, b = product.operands(3 * 128, torch.float16, batch=1)
    assert_matches(product.op(a, b, config=config), product.dense(a, b))
    found, arguments = items_launched(launches[-1], device), launches[-1][1]
    sizes = {"num_block": 256 // config.get("TILE_M", 64), "num_head": 3, "seqlen_k": 1, "headdim": 1}
    assert found == trace(config["schedule"], **sizes, l2_bytes=4 * together)
    first_task = arguments["tasks_at"] + found[0][0][0] * arguments["task_step"]
    assert arguments["table_ptr"][first_task + 3] == 4


@pytest.mark.parametrize("kind", ["single", "lpt", "persistent"])
def test_a_sparse_result_follows_the_schedule(device, launches, kind):
    product = Product("sdd", layout=torch.ones(1, 4, 1), block=64, device=device)
    a, b = product.operands(8, torch.float16, batch=2)
    assert_matches(product.op(a, b, config=SAMPLED | WIDE | {"schedule": kind}), product.dense(a, b))
    assert items_launched(launches[-1], device) == trace(kind, num_block=2, num_batch=2, seqlen_k=1, headdim=1)


@pytest.mark.parametrize("kind", KINDS)
def test_attention_follows_the_schedule(device, launches, kind):
    bounds = bounds_of([70, 3], device)
    attention(*operands(73, heads=2, device=device), cu_seqlens=bounds, config=TMA | {"schedule": kind})
    found = items_launched(launches[-1], device)
    sizes = {"num_head": 2, "seqlen_k": 36, "headdim": 64, "tile_shape_mn": (64, 64), "programs_per_sm": 2}
    assert found == trace(kind, cu_seqlens=bounds, **sizes)


@triton.jit
def _record_alternating(state, items_ptr, MOST: tl.constexpr):
    for turn in range(count_items(state)):
        block, head, batch = alternating_item(state, turn)
        tl.store(items_ptr + tl.program_id(0) * MOST + turn, (batch * 100 + head) * 100 + block)


def test_alternating_sets_of_heads_give_out_each_tile_once_and_share_causal_work_evenly(device):
    sizes = {"num_block": 15, "num_head": 4, "num_batch": 2, "seqlen_k": 1, "headdim": 1, "l2_bytes": 8, "sm_count": 8}
    plan, items = schedule.make_schedule("persistent_lpt", device, **sizes), torch.full((8, 15), -1, device=device)
    _record_alternating[plan.grid](plan.state, items, 15)
    tiles = [(batch * 100 + head) * 100 + block for batch in range(2) for head in range(4) for block in range(15)]
    assert items.flatten().sort().values.tolist() == tiles
    plain = max(sum(item[0] for item in own) for own in trace("persistent_lpt", **sizes))
    assert (items % 100).sum(1).max() <= 1.05 * 15 * 7 < plain
