"""Hands the tasks of a layout's tables to a tile scheduler."""

from typing import Any

import torch

from tiletune.core.values import Config
from tiletune.kernels.blocksparse.plan import Plan
from tiletune.kernels.blocksparse.tables import TASK_SIZE, Walk
from tiletune.kernels.schedulers.schedule import remembered_schedule


def tile_order(
    config: Config, plan: Plan, walk: Walk, result: torch.Tensor, columns: int, reads: tuple[int, int]
) -> tuple[int, tuple[Any, ...]]:
    """The number of programs, and the arguments that give each its tiles.

    To the scheduler a task is a block, and a column of tiles is a head. Of each head of the dense operands, one such
    column `reads` a matrix of this size. Those that run side by side get one of L2_PARTS parts of the cache.
    """
    tasks_at, n_tasks = plan.tasks(walk)
    schedule = remembered_schedule(
        config["schedule"],
        result.device,
        num_block=n_tasks,
        num_head=columns,
        num_batch=result.shape[0],
        seqlen_k=plan.heads * reads[0] * config.get("L2_PARTS", 1),
        headdim=reads[1],
        headdim_v=0,
        element_size=result.element_size(),
    )
    # The tables hold the longest task first, and a longest-first schedule begins with the last block.
    if config["schedule"].endswith("lpt"):
        return schedule.programs, (tasks_at + TASK_SIZE * (n_tasks - 1), -TASK_SIZE, schedule.state)
    return schedule.programs, (tasks_at, TASK_SIZE, schedule.state)


def walks_columns(plan: Plan) -> bool:
    return plan.trans_a if plan.mode == "dsd" else not plan.trans_b
