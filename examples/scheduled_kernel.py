"""A kernel of your own under each tile scheduler: the sum of every row of a ragged batch."""

import torch
import triton
import triton.language as tl

from tiletune.kernels.schedulers import KINDS, count_items, make_schedule, work_item

ROWS, WIDTH = 16, 32


@triton.jit
def row_sums(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    state: tl.tuple,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    for turn in range(count_items(state)):
        block, _, batch = work_item(state, turn)
        rows = tl.load(bounds_ptr + batch) + block * ROWS + tl.arange(0, ROWS)
        inside = rows < tl.load(bounds_ptr + batch + 1)
        tile = tl.load(x_ptr + rows[:, None] * WIDTH + tl.arange(0, WIDTH), mask=inside[:, None])
        tl.store(out_ptr + rows, tl.sum(tile, axis=1), mask=inside)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, bounds = torch.randn(50, WIDTH, device=device), torch.tensor([0, 3, 3, 50], device=device)
    for kind in KINDS:
        sizes = {"num_batch": 3, "total_q": 50, "tile_shape_mn": (ROWS, WIDTH), "seqlen_k": 50, "headdim": WIDTH}
        schedule = make_schedule(kind, device, cu_seqlens=bounds, **sizes)
        out = torch.full((50,), torch.nan, device=device)
        row_sums[schedule.grid](x, out, bounds, schedule.state, ROWS, WIDTH)
        torch.testing.assert_close(out, x.sum(1))
        print(f"{kind}: grid {schedule.grid}")


if __name__ == "__main__":
    main()
