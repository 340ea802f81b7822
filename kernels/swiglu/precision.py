"""SwiGLU's numeric options."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PrecisionConfig:
    limit: float | None
    """Caps the gate from above and clamps the linear term on both sides."""
