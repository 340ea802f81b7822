"""What a running program uses. Importing it imports neither torch nor triton."""

from tiletune.client.client import Client
from tiletune.client.declaration import Tolerance, Tunable
from tiletune.client.decorated.decorator import autotune
from tiletune.client.decorated.takeover import install
from tiletune.client.explanation import Explanation
from tiletune.client.registry import register
from tiletune.client.runtime import explain, refresh, resolve
from tiletune.client.warm_up import precompile
from tiletune.core.axes import Axis
from tiletune.core.lookup import Answer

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
