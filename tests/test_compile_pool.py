"""The pool, compiling real binaries for a GPU that need not be here."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tiletune.tuner.compile_pool import CompilePool
from tiletune.tuner.compiling import Request, Target
from tiletune.tuner.processes import start_fork_server

FAULTS = ["none", "refused", "compiler_abort", "compiler_overrun", "wrong"]
PLAN = f"""
import json, torch
from tests import toy_kernels
from tiletune.tuner.compiling import Target, aim_at, watch_launches
aim_at(Target("cuda", 90, 32))
with watch_launches(dry=True) as seen:
    for fault in {FAULTS}:
        toy_kernels.launch({{"BLOCK": 128, "FAULT": fault}}, torch.ones(256))
print(json.dumps(seen.requests))
"""


@pytest.fixture(scope="module")
def requests():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    planned = subprocess.check_output([sys.executable, "-c", PLAN], cwd=Path(__file__).parents[1], env=environment)
    found = [Request(function, data, Target(*target)) for function, data, target in json.loads(planned)]
    return dict(zip(FAULTS, found, strict=True))


def test_a_refusal_an_abort_and_an_overrun_each_cost_one_compile(requests, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    start_fork_server()
    with contextlib.closing(CompilePool(["tests.toy_kernels"], seconds=8, size=1)) as pool:
        compiles = {fault: pool.submit(request) for fault, request in requests.items()}
        verdicts = {fault: compiling.result() for fault, compiling in compiles.items()}
        assert pool.submit(requests["none"]) is compiles["none"]
        assert pool.submit(requests["compiler_abort"]) is not compiles["compiler_abort"]

    assert [verdict.status for verdict in verdicts.values()] == ["ok", "compile_error", "crash", "timeout", "ok"]
    assert "this config is refused" in verdicts["refused"].reason
    assert "signal 6" in verdicts["compiler_abort"].reason
    assert len(list(tmp_path.glob("*/_double.cubin"))) == 2
