"""Forward flash attention."""

from tiletune.kernels.attention.operator import attention

__all__ = ["attention"]
