"""Block-sparse matrix products."""

from tiletune.kernels.blocksparse.conversions import from_bsr, from_dense, to_bsr, to_dense
from tiletune.kernels.blocksparse.operator import matmul

__all__ = ["from_bsr", "from_dense", "matmul", "to_bsr", "to_dense"]
