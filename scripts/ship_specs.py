"""Writes the built-in kernels' specs into the package, where the service reads them without importing torch."""

import dataclasses

from tiletune.client.registry import load_kernels
from tiletune.core import snapshot


def main() -> None:
    built_in = [each.spec for each in load_kernels().values() if each.launch.__module__.startswith("tiletune.")]
    shipped = snapshot.shipped() if snapshot.SHIPPED_PATH.exists() else snapshot.Snapshot()
    snapshot.SHIPPED_PATH.write_bytes(snapshot.encode(dataclasses.replace(shipped, kernels=built_in), indent=1))


if __name__ == "__main__":
    main()
