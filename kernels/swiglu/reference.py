"""SwiGLU in plain PyTorch."""

import torch

from tiletune.kernels.swiglu.precision import PrecisionConfig


def swiglu_fp32(a: torch.Tensor, alpha: float, limit: float | None) -> torch.Tensor:
    gate, linear = a[..., 0::2].float(), a[..., 1::2].float()
    if limit is not None:
        gate, linear = gate.clamp(max=limit), linear.clamp(-limit, limit)
    return gate * torch.sigmoid(alpha * gate) * (linear + 1)


def swiglu_torch(a: torch.Tensor, alpha: float, precision_config: PrecisionConfig) -> torch.Tensor:
    return swiglu_fp32(a, alpha, precision_config.limit).to(a.dtype)
