"""Makes winners known to this process, without tuning."""

import uuid

from tiletune.client import refresh
from tiletune.client.device import probe
from tiletune.client.winners import disk_cache
from tiletune.core import snapshots
from tiletune.core.records import Fault, Problem, Status, Winner, now


def serve(kernel, *winners, origin=None, wrong=()):
    """Each winner, and each of `wrong`, is a dict of axes and one of parameters. A later call with the same `origin`
    replaces them."""
    declared = kernel.declaration
    usual = {"dtype": "float32", "dtypes": "extra_ptr:none" if "extra_ptr" in declared.parameters else "same"}

    def described(axes, parameters):
        problem = Problem(declared.name, declared.spec.shape(usual | axes), probe(), declared.build)
        return problem, {"num_warps": 4, "num_stages": 3} | parameters

    records = [Winner(*described(*each), 1.0, 2.0, 0, now()) for each in winners]
    faults = [Fault(*described(*each), Status.WRONG, declared.check_hash) for each in wrong]
    content = snapshots.encode(snapshots.Snapshot([declared.spec], records, faults=faults))
    disk_cache.write(probe(), origin or uuid.uuid4().hex, content)
    refresh()
