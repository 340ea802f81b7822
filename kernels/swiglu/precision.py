"""SwiGLU's numeric options. A scale is a one-element fp32 tensor on the input's device."""

from dataclasses import dataclass, field

import torch

from tiletune.kernels.shared.arguments import DTYPE_NAMES

FP8_NAMES = {torch.float8_e4m3fn: "float8_e4m3fn", torch.float8_e5m2: "float8_e5m2"}
FORMAT_NAMES = DTYPE_NAMES | FP8_NAMES
FORMATS = {name: dtype for dtype, name in FORMAT_NAMES.items()}


@dataclass(frozen=True)
class InFlexData:
    dtype: torch.dtype | None = None
    """The fp8 format in which to read one-byte storage."""
    scale: torch.Tensor | None = None
    """Multiplies the input."""


@dataclass(frozen=True)
class OutFlexData:
    dtype: torch.dtype | None = None
    """The fp8 format in which to write one-byte storage."""
    expected_scale: torch.Tensor | None = None
    """Divides the result."""
    actual_scale: torch.Tensor | None = None
    """Is raised to the expected scale at which the result would just fit its format."""
    checksum_scale: torch.Tensor | None = None
    """Its 32 bits are XORed with those of each result in fp32."""


# `torch.compile` can trace these defaults only as functions.
@dataclass(frozen=True)
class FlexCtx:
    out_data: OutFlexData = field(default_factory=lambda: OutFlexData())
    inp_data: InFlexData = field(default_factory=lambda: InFlexData())
    saturate_inf: bool = False
    """Clamps the stored result to its format's range. fp8 results always are."""


@dataclass(frozen=True)
class PrecisionConfig:
    limit: float | None
    """Caps the gate from above and clamps the linear term on both sides."""
    flex_ctx: FlexCtx = field(default_factory=lambda: FlexCtx())


def formats_of(storage: torch.dtype, flex: FlexCtx) -> tuple[torch.dtype, torch.dtype]:
    """What the input and the result hold. Only one-byte storage is reinterpreted."""
    if storage in DTYPE_NAMES:
        return storage, storage
    read = flex.inp_data.dtype or storage
    written = flex.out_data.dtype or (storage if storage in FP8_NAMES else read)
    if storage not in FP8_NAMES and (storage not in (torch.uint8, torch.int8) or read == storage):
        raise ValueError(
            f"a has dtype {storage}; use one of {', '.join(FORMATS)}, or bytes with an fp8 dtype in InFlexData"
        )
    for name, dtype in (("InFlexData", read), ("OutFlexData", written)):
        if dtype not in FP8_NAMES:
            raise ValueError(f"{name} has dtype {dtype}, but bytes can only be {' or '.join(FP8_NAMES.values())}")
    return read, written
