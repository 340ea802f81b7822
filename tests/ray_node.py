"""`ray start` without Ray's API server, which asks the clouds' metadata addresses even with usage reporting off."""

from ray._private.node import Node
from ray.scripts.scripts import main

if __name__ == "__main__":
    assert callable(Node.start_api_server)
    Node.start_api_server = lambda *_, **__: None
    main()
