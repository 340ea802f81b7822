"""Kernels run on the GPU if there is one, else in Triton's interpreter. No test sees the user's files."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available() and "TRITON_INTERPRET" not in os.environ
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_terminal_summary(terminalreporter):
    where = (
        f"on {torch.cuda.get_device_name()}" if HAS_GPU else "in Triton's interpreter, on tiny shapes: no GPU in use"
    )
    terminalreporter.write_line(f"Kernels ran {where}.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def private_files(tmp_path, monkeypatch):
    from tiletune.client import refresh

    for name in ("TILETUNE_URL", "TILETUNE_TOKEN", "TILETUNE_SNAPSHOT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TILETUNE_DB", str(tmp_path / "tiletune.db"))
    monkeypatch.setenv("TILETUNE_CACHE", str(tmp_path / "cache"))
    refresh()
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture
def store():
    from tiletune.store import Store

    opened = Store()
    yield opened
    opened.database.close()
