"""What a running program uses. Importing it imports neither torch nor triton."""

from tiletune.client.autotuning.decorator import autotune
from tiletune.client.autotuning.install import install
from tiletune.client.client import Client
from tiletune.client.explanation import Explanation
from tiletune.client.precompiling import precompile
from tiletune.client.registry import register
from tiletune.client.resolver import refresh
from tiletune.client.runtime import explain, resolve
from tiletune.client.tunable import Tolerance, Tunable
from tiletune.core.axes import Axis
from tiletune.core.lookup.index import Answer

__all__ = [
    "Answer",
    "Axis",
    "Client",
    "Explanation",
    "Tolerance",
    "Tunable",
    "autotune",
    "explain",
    "install",
    "precompile",
    "refresh",
    "register",
    "resolve",
]
