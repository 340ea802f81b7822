"""A Ray node with declared GPUs, on loopback. Usage: ray_node.py head|worker PORT GPUS"""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams


class QuietNode(Node):
    def start_api_server(self, *_, **__):
        """That process asks the clouds' metadata addresses, even with the dashboard and usage reporting off."""


if __name__ == "__main__":
    assert callable(Node.start_api_server)
    is_head, port = sys.argv[1] == "head", int(sys.argv[2])
    place = {"gcs_server_port": port} if is_head else {"gcs_address": f"127.0.0.1:{port}"}
    resources = {"num_gpus": int(sys.argv[3]), "num_cpus": 0, "object_store_memory": 80 * 2**20}
    settings = RayParams(node_ip_address="127.0.0.1", include_dashboard=False, no_monitor=True, **place, **resources)
    node = QuietNode(settings, head=is_head)
    print("ready", flush=True)
    signal.pause()
