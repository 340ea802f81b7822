"""Whole programs under the real commands."""

import json
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.decorated import toys
from tests.support.in_process import tiletune
from tests.support.processes import eventually, service, started
from tiletune.cli.time_limit import TimeLimit
from tiletune.cli.tune_report import Report
from tiletune.cli.tuning import tune_all
from tiletune.client import autotune, explain, refresh
from tiletune.client.autotuning import untuned

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((ROOT / "examples" / "own_kernel").glob("*.py"))
RUN_ALL = "import runpy, sys\nfor path in sys.argv[1:]: runpy.run_path(path, run_name='__main__')"

LIBRARY = """
import torch, triton, triton.language as tl

FACTOR = tl.constexpr(3)
configs = [triton.Config({"BLOCK": block}) for block in (16, 256)]

@triton.jit
def scaled(x):
    return x * FACTOR

@triton.autotune(configs, key=["n"])
@triton.jit
def kernel(x_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x_ptr + offsets, scaled(tl.load(x_ptr + offsets, offsets < n)), offsets < n)

@triton.jit
def special(BLOCK: tl.constexpr): ...
special = triton.autotune(configs, [])(triton.autotune(configs[:1], [])(special))

def triple(x):
    kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, len(x))
"""
# It has no main guard, so importing it would run it again.
APP = """
import sys, time, torch, library, sitecustomize
from tiletune.kernels.swiglu import PrecisionConfig, swiglu

x = torch.ones(200, device="cuda" if torch.cuda.is_available() else "cpu")
torch.compile(library.triple, fullgraph=True)(x)
swiglu(x.view(1, -1), 1.0, PrecisionConfig(None))
print("sum", x.sum().item(), sitecustomize.OWN, file=open("runs", "a"))
print("on stdout", flush=True)
try:
    open("serving", "w").close()
    time.sleep(300)
except KeyboardInterrupt:
    sys.exit(130)
"""
# The recorder wraps `torch.empty`, which a default device and TorchScript must not notice.
# It also acts on the first import of Triton, which `install()` makes here.
SAVING_APP = """
from tiletune.client import install
install()
import json, sys, torch, library

@torch.jit.script
def scripted(x):
    return torch.empty_like(x).fill_(1)

with torch.device("meta"):
    assert torch.empty(1).is_meta
library.triple(scripted(torch.empty(2**22, device="cuda") if torch.cuda.is_available() else torch.empty(1024)))
json.dump(library.kernel.best_config.kwargs, open(sys.argv[1], "w"))
"""


def test_one_run_tunes_the_examples_and_they_then_launch_the_winners(monkeypatch):
    done = tiletune("tune", "--json", "--run", "--", sys.executable, "-c", RUN_ALL, *EXAMPLES)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert len(report["results"]) == len(EXAMPLES) == 5
    assert report["program"] == {"exit_code": 0, "needs_install": [], "left_to_triton": []}
    monkeypatch.setattr(untuned, "_warned", set())
    refresh()
    for example, result in zip(EXAMPLES, report["results"], strict=True):
        assert result["checked_against"] == ("reference" if example.stem == "matmul" else "default")
        assert list(result["trials"]) == ["ok"]
        module, _, name = result["kernel"].partition(".")
        kernel = runpy.run_path(str(example), run_name="__main__")[name]
        assert (module, kernel.declaration.values_of(kernel.best_config)) == (example.stem, result["config"])
        assert explain(result["kernel"], **result["shape"]).answer.match == "exact"
    assert not untuned._warned


def test_a_library_that_saves_its_choice_saves_the_winner(tmp_path):
    (tmp_path / "library.py").write_text(LIBRARY)
    (tmp_path / "app.py").write_text(SAVING_APP)
    program = [sys.executable, tmp_path / "app.py", saved := tmp_path / "saved.json"]
    done = tiletune("tune", "--kernels", "tests.support.counted_clock", "--json", "--run", "--", *program)
    assert done.returncode == 0, done.stderr
    assert [(each["measured"], each["disturbed"]) for each in json.loads(done.stdout)["results"]] == [(0, None)]
    assert json.loads(saved.read_text()) == {"BLOCK": 256}


def test_an_unedited_server_is_recorded_until_it_is_interrupted(tmp_path):
    (tmp_path / "site").mkdir()
    for name, text in {"library.py": LIBRARY, "app.py": APP, "site/sitecustomize.py": "OWN = 'kept'"}.items():
        (tmp_path / name).write_text(text)
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    (temporary := tmp_path / ("too long for a socket" * 4)).mkdir()
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": path, "TMPDIR": str(temporary)}}
    words = ["tune", "--json", "--budget", 2, "--run", "--", sys.executable, "app.py"]
    with started(*words, stderr=subprocess.PIPE, start_new_session=True, **options) as tuning:
        eventually(lambda: (tmp_path / "serving").exists() or tuning.poll() is not None)
        os.killpg(tuning.pid, signal.SIGINT)
        output, messages = tuning.communicate()
    assert tuning.returncode == 0, messages
    report = json.loads(output)
    assert [(each["kernel"], each["trials"]) for each in report["results"]] == [
        ("library.kernel", {"ok": 2}),
        ("swiglu", {"ok": 2}),
    ]
    assert report["program"] == {
        "exit_code": None,
        "needs_install": ["library.kernel"],
        "left_to_triton": ["library.special"],
    }
    assert "\n[1/2] kernel n=200 dtype=float32\n" in messages
    assert "on stdout" in messages and "until it calls tiletune.client.install()" in messages
    assert (tmp_path / "runs").read_text() == "sum 600.0 kept\n"
    assert not list(temporary.glob("tiletune-*/"))


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["--run"], 2, "--run takes a command"),
        (["--run", "--", "no-such-program"], 2, "cannot run 'no-such-program': No such file"),
        (["swiglu", "--only", "x"], 2, "need --run"),
        (["swiglu", "--total-seconds", "0"], 2, "must be above 0"),
        (["--run", "--", sys.executable, "-c", "raise SystemExit(3)"], 1, "exit code 3 before it launched"),
    ],
)
def test_a_run_that_records_nothing_says_why(words, code, message):
    done = tiletune("tune", *words)
    assert (done.returncode, "Traceback" in done.stderr) == (code, False) and message in done.stderr


def test_only_the_selected_kernels_are_recorded(record, device):
    kernels, x = [toys.variant(name) for name in ("chunk_fwd", "chunk_bwd", "rechunk")], torch.ones(8, device=device)
    found = record(lambda: [toys.launch(each, x) for each in kernels], only=("chunk_*", "nothing"))
    assert [task.spec.name for task in found.tasks] == ["toys.chunk_fwd", "toys.chunk_bwd"]
    assert found.unselected == ["toys.rechunk"]


def test_a_time_limit_shortens_each_search_and_then_leaves_shapes_for_the_next_run(record, tuner, device):
    class Limit(TimeLimit):
        def _left(self):
            return 0 if report.results else 1e-9

    kernel, report = autotune({"BLOCK": [2**each for each in range(4, 16)]}, ["n"])(toys.double), Report()
    tasks = record(lambda: [toys.launch(kernel, torch.rand(n, device=device)) for n in (8, 9, 10)]).tasks
    tune_all(tuner, tasks, report, Limit(1))
    assert [each.statuses for each in report.results] == [{"ok": 1}]
    assert (report.unfinished, report.exit_code) == (tasks[1:], 0)


def test_a_miss_is_tuned_by_a_worker_that_has_the_workload(device, monkeypatch):
    monkeypatch.setattr(untuned, "_warned", set())
    x, without_workload = torch.ones(100, device=device), toys.autotune({"BLOCK": [64, 128]}, ["n"])(toys.double)
    # In a thread of this process, FastAPI's own `catch_warnings` could undo that of `pytest.warns`.
    with (
        service() as http,
        started("worker", "--json", "--url", http.url, "--kernels", toys.__name__, cwd=ROOT) as worker,
    ):
        assert "toys.tolerant" in json.loads(worker.stdout.readline())["kernels"]
        monkeypatch.setenv("TILETUNE_URL", http.url)
        monkeypatch.setattr("tiletune.client.winners.device_winners.LONGEST_WAIT_SECONDS", 60)
        with pytest.warns(UserWarning, match="no winner for tests.decorated.toys.double"):
            for kernel in (toys.TOLERANT, without_workload):
                toys.launch(kernel, x)
        assert untuned._warned == {without_workload.declaration.name}
        (job,) = eventually(
            lambda: [each for each in http.get("/v1/jobs").json()["items"] if each["state"] in ("done", "failed")]
        )
        assert (job["kernel"], job["state"]) == ("toys.tolerant", "done")
        refresh()
        answer = explain("tolerant", n=100, dtype="float32", dtypes="extra_ptr:none").answer
    assert (answer.match, answer.checked_against) == ("exact", "default")


def test_a_compiled_graph_holds_the_served_config_alone():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.decorated.traced"]
    assert subprocess.check_output(command, cwd=ROOT, env=environment, text=True) == "traced\n"
