"""What is fixed about a product: its mode, its transposes and its layout's tables."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from tiletune.kernels.blocksparse.tables import Walk, build_tables, walks_for

BLOCKS = (16, 32, 64, 128)
MODES = ("sdd", "dsd", "dds")


class Plan(NamedTuple):
    mode: str
    trans_a: bool
    trans_b: bool
    trans_c: bool
    block: int
    heads: int
    rows: int
    columns: int
    """The layout's, in blocks."""
    nnz: int
    pattern: str
    tables: torch.Tensor
    spans: Sequence[int]
    layout: torch.Tensor | None = None
    """Only the reference reads it."""

    def tasks(self, walk: Walk) -> tuple[int, int]:
        """Their offset in the tables, and their number."""
        position = walks_for(self.block)[walk]
        return self.spans[position], self.spans[position + 1]


def checked_block(block: int) -> int:
    if block not in BLOCKS:
        raise ValueError(f"block must be one of {BLOCKS}, not {block!r}")
    return int(block)


def make_plan(
    layout: torch.Tensor, pattern: str, block: int, mode: str, device: torch.device, transposes: tuple[bool, bool, bool]
) -> Plan:
    # Autograd could not save tables made in inference mode.
    with torch.inference_mode(False):
        tables, spans = build_tables(layout, block)
        tables = tables.to(device)
    heads, rows, columns = layout.shape
    return Plan(mode, *transposes, block, heads, rows, columns, int(layout.sum()), pattern, tables, spans, layout)


def gradient_plans(plan: Plan) -> tuple[Plan, Plan]:
    """The gradient of a is a product of the result's gradient and b; that of b, of a and the result's gradient."""
    c, a, b = list(plan.mode)
    trans_a, trans_b, trans_c = plan.trans_a, plan.trans_b, plan.trans_c
    return (
        plan._replace(mode=a + c + b, trans_a=trans_c, trans_b=not trans_b, trans_c=trans_a),
        plan._replace(mode=b + a + c, trans_a=not trans_a, trans_b=trans_c, trans_c=trans_b),
    )


def product_sizes(plan: Plan, a: torch.Tensor, b: torch.Tensor) -> tuple[int, int, int, int]:
    """M and K of the left operand, then K and N of the right one, after their transposes."""
    sparse = (plan.rows * plan.block, plan.columns * plan.block)
    left = sparse if plan.mode == "dsd" else (a.shape[2], a.shape[3])
    right = sparse if plan.mode == "dds" else (b.shape[2], b.shape[3])
    left, right = left[::-1] if plan.trans_a else left, right[::-1] if plan.trans_b else right
    return left[0], left[1], right[0], right[1]


def output_shape(plan: Plan, a: torch.Tensor, b: torch.Tensor) -> tuple[int, int, int, int]:
    if plan.mode == "sdd":
        return a.shape[0], plan.nnz, plan.block, plan.block
    m, _, _, n = product_sizes(plan, a, b)
    return (a.shape[0], plan.heads, n, m) if plan.trans_c else (a.shape[0], plan.heads, m, n)
