"""A changed build hash ends the kernel's exact winners, and a changed check hash its faults.

Change one here only on purpose: then tune the shipped results again, and say so in the changelog.
"""

import importlib.util
from unittest import mock

import pytest

from tiletune.client import registry

BUILD_AND_CHECK = {
    "attention": ("e6c51bc3abad3bda", "2c9b65e9bc6f6b2e"),
    "blocksparse": ("50e902dca6413de6", "8470d167c5cd24c0"),
    "ceiling_copy": ("04413620be210662", "2996a60944fbf650"),
    "ceiling_matmul": ("a9591c7095bd7974", "7e21397b4b20e99b"),
    "moe": ("1dd56b2e327c3291", "7a670bceeced7195"),
    "routing": ("9914e3a0ee2c2de4", "676e4f592b1d9fbb"),
    "swiglu": ("6e0b782056bcd9fb", "592a4b90279363ae"),
}


@pytest.mark.parametrize("name", BUILD_AND_CHECK)
def test_a_built_in_kernel_keeps_its_hashes(name):
    kernel = registry.find_kernel(name)
    assert (kernel.build.source, kernel.check_hash) == BUILD_AND_CHECK[name]


@pytest.mark.parametrize(
    ("module", "build"),
    [
        ("scale", "e5aff4e529fa2a54"),
        ("own_kernel.elementwise", "ffe753252c0bc762"),
        ("own_kernel.matmul", "8030d4dec3a8c7db"),
    ],
)
def test_a_users_kernel_keeps_its_build_hash(module, build):
    spec = importlib.util.find_spec(f"examples.{module}")
    with mock.patch.dict(registry.kernels, clear=True):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
        (kernel,) = registry.kernels.values()
        assert kernel.build.source == build
