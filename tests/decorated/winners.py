"""Makes winners known to this process, without tuning."""

import uuid

from tiletune.client import disk_cache, refresh
from tiletune.client.probe import probe
from tiletune.core import snapshot
from tiletune.core.records import Problem, Winner, now


def serve(kernel, *winners, origin=None):
    """Each winner is a dict of axes and a dict of parameters. A later call with the same `origin` replaces them."""
    declared = kernel.declaration
    usual = {"dtype": "float32", "dtypes": "extra_ptr:none" if "extra_ptr" in declared.parameters else "same"}
    records = [
        Winner(
            Problem(declared.name, declared.spec.shape(usual | axes), probe(), declared.build),
            {"num_warps": 4, "num_stages": 3} | parameters,
            *(1.0, 2.0, 0, now()),
        )
        for axes, parameters in winners
    ]
    disk_cache.write(probe(), origin or uuid.uuid4().hex, snapshot.encode(snapshot.Snapshot([declared.spec], records)))
    refresh()
