"""What the measuring process is told in order to set a shape up."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tiletune.client.registry import Declared, find_kernel
from tiletune.client.tunable import Tunable
from tiletune.core.errors import CodeChanged
from tiletune.core.records import Build
from tiletune.core.values import Shape, describe

if TYPE_CHECKING:
    import torch

    from tiletune.tuner.measure.case import Case


@dataclass(frozen=True)
class Recipe(ABC):
    kernel: str
    shape: Shape
    cache: str

    @abstractmethod
    def make(self, device: "torch.device", method: str) -> "Case": ...

    def __str__(self) -> str:
        return f"{self.kernel} {describe(self.shape)}"


@dataclass(frozen=True)
class FromDeclaration(Recipe):
    code: tuple[Build, str]
    seed: int

    def make(self, device: "torch.device", method: str) -> "Case":
        from tiletune.tuner.measure.generated_case import GeneratedCase

        tunable = unchanged_kernel(self.kernel, self.code)
        assert isinstance(tunable, Tunable)
        return GeneratedCase(tunable, self.shape, device, self.seed, method)


def code_of(kernel: Declared) -> tuple[Build, str]:
    return kernel.build, kernel.check_hash


def unchanged_kernel(name: str, code: tuple[Build, str]) -> Declared:
    if code_of(kernel := find_kernel(name)) != code:
        raise CodeChanged(
            f"Triton, or the code or constants of {name}, changed since this command started; start it again"
        )
    return kernel
