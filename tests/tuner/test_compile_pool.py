"""The pool, compiling real binaries for a GPU that need not be here."""

import contextlib
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.fork_servers import unchanged_fork_server
from tiletune.tuner.compile import pool as compile_pool
from tiletune.tuner.compile.pool import CompilePool

pytestmark = pytest.mark.oldest_triton

FAULTS = ["none", "refused", "compiler_abort", "compiler_overrun", "compiler_greed", "wrong"]
PLAN = f"""
import pickle, sys, torch
from tests.support import toy_kernels
from tiletune.compat.dry_runs import Target
from tiletune.compat.compiler import aim_at
from tiletune.compat.dry_runs import watch_launches
aim_at(Target("cuda", 90, 32))
with watch_launches(dry=True) as seen:
    for fault in {FAULTS}:
        toy_kernels.launch({{"BLOCK": 128, "FAULT": fault}}, torch.ones(256))
    toy_kernels.takes_odd_arguments[(1,)](toy_kernels.Span(torch.ones(4), 4), "fp16")
sys.stdout.buffer.write(pickle.dumps(seen.requests))
"""
# Its kernel has no name that another process could import, and needs every kind of thing from its surroundings.
SCRIPT = """
import pickle, sys, torch, triton, triton.language as tl
from triton.language import sum as total
from triton.language.extra import libdevice
from tiletune.compat.dry_runs import Target
from tiletune.compat.compiler import aim_at
from tiletune.compat.dry_runs import watch_launches

WIDTH, KIND = 32, tl.constexpr(tl.float16)

@triton.constexpr_function
def twice(size):
    return 2 * size

@triton.jit(noinline=True)
def squashed(x):
    return libdevice.tanh(x)

def make(shift):
    @triton.jit(do_not_specialize=["n"])
    def nested(out, n, BLOCK: tl.constexpr = WIDTH):
        tl.store(out, squashed(total(tl.load(out + tl.arange(0, twice(BLOCK))).to(KIND).to(tl.float32))) + n + shift)
    return nested

aim_at(Target("cuda", 90, 32))
kernel, hits = make(tl.constexpr(3)), []
if sys.argv[1] == "plan":
    with watch_launches(dry=True) as seen:
        kernel[(1,)](torch.ones(64), 16)
    pickle.dump(seen.requests, sys.stdout.buffer)
else:
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    kernel.warmup(torch.ones(64), 16, grid=(1,))
    print(hits)
"""


@pytest.fixture(scope="module", autouse=True)
def fork_server():
    with unchanged_fork_server():
        yield


@pytest.fixture(scope="module")
def requests():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    planned = subprocess.check_output([sys.executable, "-c", PLAN], cwd=Path(__file__).parents[2], env=environment)
    return dict(zip([*FAULTS, "odd arguments"], pickle.loads(planned), strict=True))


def test_a_refusal_an_abort_and_an_overrun_each_cost_one_compile(requests, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compile_pool, "usable_memory", lambda: 0)
    with contextlib.closing(CompilePool(["tests.support.toy_kernels"], seconds=12, size=1)) as pool:
        compiles = {fault: pool.submit(request) for fault, request in requests.items()}
        verdicts = {fault: compiling.result() for fault, compiling in compiles.items()}
        assert pool.submit(requests["none"]) is compiles["none"]
        assert pool.submit(requests["compiler_abort"]) is not compiles["compiler_abort"]

    assert [verdict.status for verdict in verdicts.values()] == [
        "ok",
        "compile_error",
        "crash",
        "timeout",
        "crash",
        "ok",
        "ok",
    ]
    assert "this config is refused" in verdicts["refused"].reason
    assert "signal 6" in verdicts["compiler_abort"].reason
    assert "over 2 GiB of memory" in verdicts["compiler_greed"].reason
    assert len(list(tmp_path.glob("*/_double.cubin"))) == 2


def test_an_unusable_cache_folder_is_not_held_against_the_config(requests, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", "/dev/null/cache")
    with contextlib.closing(CompilePool(["tests.support.toy_kernels"], seconds=60, size=1)) as pool:
        assert pool.submit(requests["none"]).result().status == "crash"


def test_a_kernel_that_cannot_be_imported_is_compiled_for_its_program_all_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    (script := tmp_path / "script.py").write_text(SCRIPT)
    (request,) = pickle.loads(subprocess.check_output([sys.executable, script, "plan"]))
    with contextlib.closing(CompilePool([], seconds=120, size=1)) as pool:
        assert pool.submit(request).result().status == "ok"
    assert subprocess.check_output([sys.executable, script, "launch"], text=True) == "[True]\n"


def test_the_pool_builds_the_programs_binary_or_none(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--noconftest",
        "-pno:cacheprovider",
        "tests/compat/compiler_cases.py",
    ]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
