"""Writes the built-in kernels' specs into the package, where the service reads them without importing torch."""

import dataclasses
import json

from tiletune.client.registry import load_kernels
from tiletune.core import snapshot


def main() -> None:
    built_in = [each.spec for each in load_kernels().values() if each.launch.__module__.startswith("tiletune.")]
    shipped = snapshot.shipped() if snapshot.SHIPPED_PATH.exists() else snapshot.Snapshot()
    document = json.loads(snapshot.encode(dataclasses.replace(shipped, kernels=built_in)))
    snapshot.SHIPPED_PATH.write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    main()
