"""Block-sparse matrix products."""

from tiletune.kernels.blocksparse.operator import matmul

__all__ = ["matmul"]
