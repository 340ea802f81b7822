"""Saves all that a released worker sends to its own release's service during some jobs, and the answers.

It was run once, in a checkout of that release, whose modules it imports: python PATH/record_worker.py FOLDER
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

# The fast config of `picky` is wrong for the first size. So the later jobs read a fault, finals and hints.
JOBS = [[{"n": 1624}, {"n": 2000}], [{"n": 2000}, {"n": 1624}, {"n": 4000}, {"n": 2**40}]]


def record(folder, scratch):
    os.environ.update(TRITON_INTERPRET="1", TOY_FAULT="wrong", XDG_DATA_HOME=scratch, TILETUNE_CACHE=scratch)
    from tiletune.cli.app import app
    from tiletune.client import service as http

    exchanges, one_at_a_time, send = [], threading.Lock(), http._request

    def send_and_note(url, method, route, parameters, body, *rest):
        with one_at_a_time:
            answer = send(url, method, route, parameters, body, *rest)
            exchanges.append({"method": method, "route": route, "body": body.decode(), "answer": json.loads(answer)})
        return answer

    command = [sys.executable, "-m", "tiletune.cli", "serve", "--port=0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as service:
        try:
            url = json.loads(service.stdout.readline())["url"]
            work = ["worker", "--url", url, "--until-idle", "--kernels", "tests.support.toy_kernels"]
            with mock.patch.object(http, "_request", send_and_note):
                app(work, standalone_mode=False)
                for shapes in JOBS:
                    http.call(
                        url, "POST", "/v1/jobs", {"kernel": "picky", "device": "interpreter", "shapes": shapes}, 9
                    )
                app(work, standalone_mode=False)
        finally:
            service.terminate()
    (folder / "worker.json.gz").write_bytes(gzip.compress(json.dumps(exchanges, indent=1).encode(), mtime=0))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(sys.argv[1]), scratch)
