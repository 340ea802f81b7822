"""What an operator can overrule."""

from dataclasses import dataclass, replace

from tiletune.core import limits
from tiletune.core.errors import BadInput, NotFound
from tiletune.core.lookup.index import Match
from tiletune.core.lookup.view import View
from tiletune.core.records import Problem
from tiletune.core.values import Config, Shape


@dataclass(frozen=True)
class Pin:
    """Serve `config` for the shape's bucket, whatever later finals find. None ends the pin."""

    kernel: str
    device: str
    shape: Shape
    config: Config | None
    triton: str | None = None
    source: str | None = None
    """With `triton`, names the build as in a lookup."""

    def problem(self, view: View) -> Problem:
        limits.check_values("config", self.config or {})
        spec = view.index.spec_called(self.kernel)
        shape, device = spec.shape(self.shape), view.describe(self.device)
        if device not in view.devices:
            if device.arch is not None:
                raise BadInput(f"several GPU models are named {self.device!r}, so the name cannot say which to pin")
            raise NotFound(f"nothing was tuned on {self.device!r}; GET /v1/devices lists the devices")
        asked = Problem(spec.name, shape, device, view.index.build(spec.name, device, self.triton, self.source))
        # The bucket's results may be stored without an axis that the kernel has gained since.
        served = view.answer_for(asked)
        return replace(asked, shape=served.shape) if served.match is Match.EXACT and served.shape else asked


@dataclass(frozen=True)
class Withdrawal:
    runs: int
    """How many were withdrawn, or restored."""
    winners_changed: int
