"""Shows a schedule's order, by running its device code."""

from typing import Any

import torch
import triton
import triton.language as tl

from tiletune.client.device import gpu_count
from tiletune.kernels.schedulers.items import count_items, work_item
from tiletune.kernels.schedulers.schedule import make_schedule
from tiletune.kernels.shared.arguments import check_launchable


@triton.jit(do_not_specialize=["room"])
def record_items(state: tl.tuple, counts_ptr: tl.tensor, items_ptr: tl.tensor, room: tl.tensor) -> None:
    program = tl.program_id(0) + tl.num_programs(0) * (tl.program_id(1) + tl.num_programs(1) * tl.program_id(2))
    count = count_items(state)
    tl.store(counts_ptr + program, count)
    for turn in range(tl.minimum(count, room)):
        item = work_item(state, turn)
        for part in tl.static_range(3):
            tl.store(items_ptr + (program.to(tl.int64) * room + turn) * 3 + part, item[part])


def trace(kind: str, *, lpt: bool = False, **arguments: Any) -> list[list[tuple[int, int, int]]]:
    """For each program that has work, its (block, head, batch) items.

    It takes the arguments of `make_schedule`, and lists for its tensors. `lpt` adds `_lpt` to `kind`.
    """
    device = torch.device("cuda", torch.cuda.current_device()) if gpu_count() else torch.device("cpu")
    check_launchable("the trace", torch.empty(0, device=device))
    for name in ("seqused", "cu_seqlens"):
        if arguments.get(name) is not None:
            given = torch.as_tensor(arguments[name], device=device)
            arguments[name] = given = given if given.numel() else given.int()
            lengths = given if name == "seqused" else given.diff()
            arguments = {"num_batch": len(lengths), "total_q": int(lengths.clamp(min=0).sum())} | arguments
    schedule = make_schedule(f"{kind}_lpt" if lpt and not kind.endswith("lpt") else kind, device, **arguments)
    if not schedule.programs:
        return []

    counts, room = torch.empty(schedule.programs, dtype=torch.int32, device=device), 1
    while True:
        items = counts.new_empty(schedule.programs, room, 3)
        record_items[schedule.grid](schedule.state, counts, items, room)
        if (most := int(counts.max())) <= room:
            break
        room = most
    return [list(map(tuple, own[:count])) for own, count in zip(items.tolist(), counts.tolist(), strict=True) if count]
