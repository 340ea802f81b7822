"""What a running program uses. Importing it imports neither torch nor triton."""

from tiletune.client.client import Client
from tiletune.client.declaration import Tolerance, Tunable
from tiletune.client.registry import register
from tiletune.client.runtime import refresh, resolve
from tiletune.core.axes import Axis
from tiletune.core.lookup import Answer

__all__ = ["Answer", "Axis", "Client", "Tolerance", "Tunable", "refresh", "register", "resolve"]
