"""Saves a release's interface and stored data: `python -m tests.release.record FOLDER`. The timings are made up."""

import contextlib
import gzip
import io
import os
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

from tests.release import interface
from tests.support.records import BUILD, DEFAULT, H100, H200, finals, timed
from tiletune.backends.http import HttpBackend
from tiletune.core.axes import Axis
from tiletune.core.errors import Unavailable
from tiletune.core.jobs import JobRequest, Offer
from tiletune.core.kernel_spec import KernelSpec
from tiletune.core.misses import Miss
from tiletune.core.records import AGAINST_DEFAULT, Problem, Run, Status, Trial
from tiletune.core.snapshots import Form
from tiletune.store import Store

URL = "http://127.0.0.1:8720"
SPEC = KernelSpec(
    "library.größe",
    (
        Axis("n", ranged=True, bucketed=True),
        Axis("density", "float", ranged=True),
        Axis("dtype", "text", choices=("float16", "float32")),
        Axis("scale", "any"),
    ),
    "An axis of each kind.",
)
RUN, SICK_RUN = (Run(f"GPU-{name}", "580", "2.11", "13.0", name, "node") for name in ("sound", "sick"))


def shape(n):
    return {"n": n, "density": 0.25, "dtype": "float16", "scale": 1e-05}


def problem(n, device=H200):
    return Problem(SPEC.name, shape(n), device, BUILD)


def fill(store):
    """A winner at n=100, a pin at 200, faults at 400, a withdrawn run at 800, and open jobs. Returns a lease."""
    store.enrol(Offer(RUN, H200, [SPEC], {SPEC.name: BUILD}))
    store.register(H100, [SPEC])
    for tuned in (problem(100), problem(100, H100), problem(200), problem(400)):
        store.add_trials(tuned, RUN, [timed({"BLOCK": 3}, 9.0), Trial({"BLOCK": 9}, Status.TOO_LARGE, reason="full")])
        store.add_finals(tuned, RUN, finals({"BLOCK": 2}))
    store.set_pin(problem(200), {"BLOCK": 3})
    wrong = Trial({"BLOCK": 5}, Status.WRONG, reason="1 element is off", check=f"{AGAINST_DEFAULT}abcd")
    store.add_trials(problem(400), RUN, [wrong, Trial({"BLOCK": 6}, Status.CRASH, reason="illegal address")])
    store.add_finals(problem(800), SICK_RUN, finals({"BLOCK": 4}))
    store.set_withdrawn(SICK_RUN.card, True)
    store.queue.submit(JobRequest(SPEC.name, H200.name, [shape(1600)], 8, 5, BUILD))
    store.queue.submit(JobRequest(SPEC.name, H100.name, [shape(6400), shape(3200)]))
    store.queue.report([Miss(SPEC.name, H200.name, shape(12800), BUILD)] * 2)
    return store.claim(RUN.id)


def exported(store, form):
    store.export(form, (content := io.BytesIO()).write)
    return content.getvalue()


def _leave_uploads(token, data_home):
    stop = threading.Event()
    stop.set()
    down = mock.patch("tiletune.client.winners.http.call", side_effect=Unavailable("down"))
    with down, mock.patch.dict(os.environ, XDG_DATA_HOME=str(data_home)):
        remote = HttpBackend(URL, stop)
        remote.add_trials(problem(1600), RUN, [timed({"BLOCK": 7}, 2.0), timed(DEFAULT, 3.0)], lease=token)
        for upload in (
            lambda: remote.add_finals(problem(1600), RUN, finals({"BLOCK": 7}), lease=token),
            lambda: remote.finish(token, None),
        ):
            with contextlib.suppress(Unavailable):
                upload()
        remote.close()


def record(folder, scratch):
    def save(name, content):
        (folder / f"{name}.gz").write_bytes(gzip.compress(content, mtime=0))

    folder.mkdir(parents=True)
    lease = fill(store := Store(str(scratch / "tiletune.db")))
    facts = {"python": interface.python_names(), "commands": interface.commands(), "routes": interface.routes(store)}
    for name, lines in facts.items():
        save(f"{name}.txt", "\n".join(sorted(set(lines))).encode())
    for form in Form:
        save(f"export_{form}", exported(store, form))
    store.database.close()
    save("tiletune.db", (scratch / "tiletune.db").read_bytes())
    _leave_uploads(lease.token, folder / "data_home")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(sys.argv[1]), Path(scratch))
