"""Runs the real commands as processes."""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil

COMMAND = [sys.executable, "-P", "-m", "tiletune.cli"]
TOYS = ["--kernels", str(Path(__file__).with_name("toy_kernels.py"))]


def tiletune(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)


def tiletune_json(*arguments, **options):
    done = tiletune(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@contextlib.contextmanager
def started(*arguments, command=COMMAND, **options):
    with subprocess.Popen([*command, *map(str, arguments)], stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()


@contextlib.contextmanager
def service(verb="serve", *arguments, port=0, **options):
    with started(verb, *arguments, "--port", port, "--json", **options) as process:
        url = json.loads(process.stdout.readline())["url"]
        with httpx.Client(base_url=url, timeout=30, trust_env=False) as http:
            http.url, http.process = url, process
            yield http


def command_with_only(site, is_kept):
    """The command, in an environment that has only some of this one's packages."""
    site.mkdir()
    installed = [path for each in reversed(sys.path) if each.endswith("-packages") for path in Path(each).glob("*")]
    for name, path in {path.name: path for path in installed}.items():
        if is_kept(name):
            (site / name).symlink_to(path)
    program = f"import site; site.addsitedir({str(site)!r}); from tiletune.cli.main import main; main()"
    return [sys.executable, "-I", "-S", "-c", program]


def has_ended(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return not any(map(is_alive, processes))


def eventually(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


def python(program):
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done
