"""`tiletune worker --ray`: an actor per GPU. Ray tracks the nodes, places the actors and restarts them."""

import contextlib
import functools
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from tiletune.backends.http import check_may_upload
from tiletune.cli.output import print_json
from tiletune.core import passwords
from tiletune.core.errors import BadInput, Unavailable
from tiletune.core.lifetime import end_with_parent

POLL_SECONDS = 1.0
RESTART_PAUSE_SECONDS = 5.0
EXIT_SECONDS = 20.0

log = logging.getLogger("tiletune.cluster")


class GpuWorker:
    """Runs `tiletune worker` on the one GPU that Ray shows it."""

    def __init__(self, arguments: Sequence[str], compilers: int | None, url: str, token: str) -> None:
        self._arguments, self._compilers, self._url, self._token = arguments, compilers, url, token
        self._process: subprocess.Popen[bytes] | None = None
        self._stopping = False

    def run(self) -> NoReturn:
        command = [sys.executable, "-P", "-m", "tiletune.cli", "worker", *self._arguments, "--max-gpus=1"]
        command.append(f"--compilers={self._compilers or _share_of_compilers()}")
        # Not arguments, which other users could read. A node's own TILETUNE_DB would go before the URL.
        environment = os.environ | {"TILETUNE_URL": self._url, "TILETUNE_TOKEN": self._token, "TILETUNE_DB": ""}
        tie = functools.partial(end_with_parent, signal.SIGTERM)
        self._process = subprocess.Popen(command, env=environment, preexec_fn=tie)
        code = self._process.wait()
        if not self._stopping:
            print(f"The worker ended with exit code {code}; Ray starts it again.", file=sys.stderr, flush=True)
        time.sleep(EXIT_SECONDS if self._stopping else RESTART_PAUSE_SECONDS)
        os._exit(1)  # Ray restarts an actor whose process dies, but not one whose method returns.

    def stop(self) -> None:
        """Lets the worker hand its shape back."""
        self._stopping = True
        if self._process is not None:
            self._process.terminate()
            self._process.wait()


def keep_workers(
    address: str, url: str, arguments: Sequence[str], compilers: int | None, max_gpus: int | None, as_json: bool
) -> None:
    # Ray takes no password in an address, and would log it.
    if address in ("", "local") or "@" in address or passwords.may_hold_password(address):
        raise BadInput("--ray takes the address of a running cluster, with no user or password: HOST:PORT, or auto")
    try:
        import ray
    except ImportError as error:
        raise BadInput("--ray needs Ray; install tiletune with its `ray` extra, here and on every node") from error
    _check_token(url)
    _join(ray, address)
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    if as_json:
        print_json({"ray": address, "gpus": int(ray.cluster_resources().get("GPU", 0))})

    recipe = ray.remote(num_gpus=1, num_cpus=0, max_restarts=-1, max_task_retries=-1, max_concurrency=2)(GpuWorker)
    actors: dict[Any, Any] = {}
    told = None
    try:
        while not stop.is_set():
            gpus = int(ray.cluster_resources().get("GPU", 0))
            if gpus != told:
                log.info("the cluster has %d GPUs", told := gpus)
            # The actor of a lost node waits for the next free GPU, so none is ever removed.
            while len(actors) < min(gpus, max_gpus or gpus):
                actor = recipe.remote(arguments, compilers, url, os.environ.get("TILETUNE_TOKEN", ""))
                actors[actor.run.remote()] = actor
            for ended in ray.wait(list(actors), timeout=0)[0]:
                _raise_cause(ray, ended)
            stop.wait(POLL_SECONDS)
    finally:
        _stop_all(ray, list(actors.values()))


def _check_token(url: str) -> None:
    """Else every actor would fail on it, again and again. A service that is down is waited for by the workers."""
    with contextlib.suppress(Unavailable):
        check_may_upload(url)


def _join(ray: Any, address: str) -> None:
    try:
        # Ray would copy the actors' output to stdout, where the JSON goes.
        with contextlib.redirect_stdout(sys.stderr):
            ray.init(address, logging_level=logging.WARNING)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise BadInput(f"cannot join the Ray cluster at {address}: {error}") from error


def _raise_cause(ray: Any, ended: Any) -> None:
    try:
        ray.get(ended)
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise BadInput(f"Ray cannot run a worker ({cause}); install tiletune on every node") from error


def _stop_all(ray: Any, actors: Sequence[Any]) -> None:
    # An actor that waits for a GPU never answers, so only as many as there are GPUs are awaited.
    if placed := min(len(actors), int(ray.cluster_resources().get("GPU", 0))):
        ray.wait([actor.stop.remote() for actor in actors], num_returns=placed, timeout=EXIT_SECONDS)
    ray.shutdown()


def _share_of_compilers() -> int:
    """The workers of one node share its cores and memory."""
    import ray

    from tiletune.tuner.compile.pool import usable_compilers

    here = ray.get_runtime_context().get_node_id()
    gpus = next(node["Resources"].get("GPU", 1) for node in ray.nodes() if node["NodeID"] == here)
    return max(1, usable_compilers() // int(gpus))
