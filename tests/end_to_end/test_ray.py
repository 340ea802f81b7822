"""Workers on a real Ray cluster of two nodes, on loopback. Its GPUs are only declared, so the workers interpret."""

import contextlib
import importlib.util
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.conftest import require
from tests.support.postgres import free_port
from tests.support.processes import TOYS, eventually, has_ended, service, started
from tiletune.core.addresses import is_loopback
from tiletune.core.jobs import JobRequest

QUIET_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Makes Ray use loopback, instead of the address that leads to the internet.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
    "RAY_health_check_period_ms": "500",
    # At Ray's usual low priority, its workers would wait for every other test.
    "RAY_worker_niceness": "0",
    "TRITON_INTERPRET": "1",
}


def family(process):
    return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@contextlib.contextmanager
def node(role, port, gpus):
    command = [sys.executable, Path(__file__).parents[1] / "support/ray_node.py", role, str(port), str(gpus)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield process
        finally:
            kill(family(process))


def workers_of(process):
    def is_worker(each):
        with contextlib.suppress(psutil.Error):
            return "tiletune.cli" in each.cmdline()

    return list(filter(is_worker, family(process)))


@pytest.mark.mostly_waits
def test_workers_follow_the_nodes_and_a_killed_nodes_shape_is_finished(store, monkeypatch):
    require(importlib.util.find_spec("ray"), "Ray")
    address = f"127.0.0.1:{(port := free_port())}"
    for name, value in QUIET_RAY.items():
        monkeypatch.setenv(name, value)

    def present():
        return {worker.run.id for worker in store.queue.workers()}

    with contextlib.ExitStack() as stack:
        # Short, as Ray's socket paths must be.
        monkeypatch.setenv("RAY_TMPDIR", stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        guarded = os.environ | {"TILETUNE_WORKER_TOKENS": "secret"}
        http = stack.enter_context(service("serve", "--lease-seconds", 8, env=guarded))
        head = stack.enter_context(node("head", port, 1))
        words = ["worker", "--ray", address, "--max-gpus", 2, "--url", http.url, *TOYS]
        driver = stack.enter_context(started(*words, env=os.environ | {"TILETUNE_TOKEN": "secret"}))
        eventually(lambda: len(present()) == 1)
        second = stack.enter_context(node("worker", port, 2))
        eventually(lambda: len(present()) == 2)
        for process in (*family(head), *family(second), *family(driver)):
            with contextlib.suppress(psutil.NoSuchProcess):
                ends = [end for each in process.net_connections() for end in (each.laddr, each.raddr) if end]
                assert all(is_loopback(end.ip.removeprefix("::ffff:")) for end in ends), process.cmdline()

        job = store.queue.submit(JobRequest("leisurely", "interpreter", [{"n": 64}, {"n": 4096}], 6))
        eventually(lambda: store.queue.depth().running_shapes == 2)
        assert (len(present()), len(workers_of(second))) == (2, 1)
        kill(family(second))
        eventually(lambda: store.queue.job(job.id).state == "done" and len(present()) == 1)

        before = present()
        kill(workers_of(head))
        eventually(lambda: present() - before)
        job = store.queue.submit(JobRequest("leisurely", "interpreter", [{"n": 256}]))
        eventually(lambda: store.queue.job(job.id).state == "running")
        running = workers_of(head)
        driver.terminate()
        assert (driver.wait(60), store.queue.job(job.id).state) == (0, "queued")
        eventually(lambda: has_ended(running), 30)
