"""Block-sparse products and their dense twins, which do not rely on the package's own reference or conversions."""

import itertools

import torch

from tests.kernels.common import rounding
from tiletune.kernels.blocksparse import matmul

MODES = ["sdd", "dsd", "dds"]
TRANSPOSES = list(itertools.product([False, True], repeat=3))
# Two heads, with an empty row, an empty column and a full row.
LAYOUT = torch.tensor([[[1, 0, 1], [0, 0, 0]], [[1, 1, 1], [0, 1, 0]]])

COMMON = {"TILE_N": 128, "num_warps": 4, "num_stages": 3}
BANDS = {**COMMON, "TILE_M": 128, "TILE_K": 64, "schedule": "lpt", "L2_PARTS": 4}
ROWS = {**COMMON, "TILE_K": 64, "SWAP": False, "TMA": True, "schedule": "lpt", "L2_PARTS": 4}
PERSISTENT = {**ROWS, "schedule": "persistent_lpt"}
SAMPLED = {**COMMON, "TILE_M": 128, "TILE_K": 64, "TMA": True, "HALVE": False, "schedule": "single"}
WIDE = {"TILE_N": 256, "num_warps": 8}


def in_strips(block, is_wide=True):
    is_small = block < 64
    width = (128 if block == 32 else 256) // (1 if is_wide else 2)
    warps = 8 if block * width > 128 * 128 else 4
    tile = {"TILE_N": width, "TILE_K": min(block, 64), "SWAP": is_small, "TMA": not is_small, "num_warps": warps}
    return ROWS | tile | {"num_stages": 4, "SPECIALISE": True, "HOLD": is_small}


def in_squares(block, width):
    tile = {"TILE_M": block, "TILE_N": width, "num_warps": 8 if block * width > 128 * 128 else 4}
    return SAMPLED | tile | {"num_stages": 4, "SPECIALISE": True}


def plainly(config, schedule):
    return {name: value for name, value in config.items() if name != "L2_PARTS"} | {"schedule": schedule}


class Product:
    def __init__(self, mode, transposes=TRANSPOSES[0], layout=LAYOUT, block=16, *, device):
        self.mode, self.transposes, self.layout, self.block, self.device = mode, transposes, layout, block, device
        self.op = matmul(layout, block, mode, device, *transposes)

    def operands(self, free=20, dtype=torch.float32, batch=2):
        trans_a, trans_b, _ = self.transposes
        stored = [size * self.block for size in self.layout.shape[1:]]
        one, two = stored[::-1] if self.transposes[{"sdd": 2, "dsd": 0, "dds": 1}[self.mode]] else stored
        m, k, n = {"sdd": (one, free, two), "dsd": (one, two, free), "dds": (free, one, two)}[self.mode]
        sparse, heads = (int(self.layout.sum()), self.block, self.block), len(self.layout)
        a = sparse if self.mode == "dsd" else (heads, k, m) if trans_a else (heads, m, k)
        b = sparse if self.mode == "dds" else (heads, n, k) if trans_b else (heads, k, n)
        return [torch.randn(batch, *sizes, device=self.device).to(dtype) for sizes in (a, b)]

    def dense(self, a, b):
        trans_a, trans_b, trans_c = self.transposes
        a = self._spread(a.double()) if self.mode == "dsd" else a.double()
        b = self._spread(b.double()) if self.mode == "dds" else b.double()
        c = (a.mT if trans_a else a) @ (b.mT if trans_b else b)
        c = c.mT if trans_c else c
        return torch.stack([c[where] for where in self._blocks()], dim=1) if self.mode == "sdd" else c

    def _spread(self, sparse):
        heads, rows, columns = self.layout.shape
        dense = sparse.new_zeros(len(sparse), heads, rows * self.block, columns * self.block)
        for place, where in enumerate(self._blocks()):
            dense[where] = sparse[:, place]
        return dense

    def _blocks(self):
        for head, *corner in self.layout.nonzero().tolist():
            yield slice(None), head, *(slice(each * self.block, (each + 1) * self.block) for each in corner)


def assert_matches(result, expected, config=None):
    torch.testing.assert_close(
        result.double(), expected.double(), rtol=rounding(result.dtype), atol=2e-4, msg=lambda text: f"{config}: {text}"
    )
