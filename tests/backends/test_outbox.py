import contextlib
import http.server
import itertools
import queue
import threading

import pytest

from tests.support.in_process import tiletune
from tests.support.processes import eventually
from tests.support.records import RUN, finals, problem
from tiletune.backends.http import HttpBackend
from tiletune.backends.outbox import Outbox
from tiletune.core.errors import BadInput, Denied, Unavailable
from tiletune.core.folders import data_folder


def unreachable(route, body):
    raise Unavailable("down")


def trials(token, *names):
    return {"token": token, "trials": list(names)}


def abandoned(root, *messages):
    outbox = Outbox(root, unreachable)
    for message in messages:
        outbox.put(*message)
    outbox.close()


def test_each_leases_trials_are_batched_and_never_pass_its_finals(tmp_path):
    abandoned(
        tmp_path,
        *(("trials", trials(token, name)) for token, name in ("a1", "b2", "a3")),
        ("finals", {"token": "a"}),
        *(("trials", trials(token, name)) for token, name in ("a4", "b5")),
    )
    sent = queue.SimpleQueue()
    outbox = Outbox(tmp_path, lambda *message: sent.put(message))
    assert [sent.get(timeout=30) for _ in range(4)] == [
        ("trials", trials("a", "1", "3")),
        ("trials", trials("b", "2", "5")),
        ("finals", {"token": "a"}),
        ("trials", trials("a", "4")),
    ]
    outbox.put("leave", {}).result(30)
    outbox.close()
    assert list(tmp_path.iterdir()) == []


def test_a_living_workers_messages_are_left_alone(tmp_path):
    living, sent = Outbox(tmp_path, unreachable), []
    living.put("finish", {"token": "a"})
    other = Outbox(tmp_path, lambda route, body: sent.append(route))
    other.put("leave", {}).result(30)
    living.close()
    other.adopt_orphans()
    eventually(lambda: sent == ["leave", "finish"], 30)
    other.close()


def test_a_refused_or_damaged_upload_is_set_aside_and_spares_the_others(tmp_path):
    abandoned(tmp_path, *(("trials", trials("a", name)) for name in ("damaged", "good", "bad", "fine")))
    min(tmp_path.glob("*/*.json")).write_text('{"rou')
    stored, token_replaced = [], threading.Event()

    def deliver(route, body):
        if not token_replaced.is_set():
            token_replaced.set()
            raise Denied("unknown token")
        if "bad" in body["trials"]:
            raise BadInput("absurd")
        stored.extend(body["trials"])

    outbox = Outbox(tmp_path, deliver)
    assert isinstance(outbox.put("finals", trials("a", "bad")).exception(30), BadInput)
    outbox.close()
    assert (stored, len(list(tmp_path.glob("refused/*.json")))) == (["good", "fine"], 3)


@contextlib.contextmanager
def gateway(answer):
    """Stands in for a proxy before the service. `answer(route)` gives a status and a body."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body = answer(self.path.rpartition("/")[2])
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

        do_GET = do_POST

        def log_message(self, *_):
            """It would end up among a command's messages."""

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("status", [413, 500])
def test_an_upload_that_alone_keeps_failing_does_not_block_the_others(status, monkeypatch):
    monkeypatch.setattr("tiletune.backends.outbox.LONGEST_PAUSE_SECONDS", 0.01)
    with gateway(lambda route: (status, "<html>") if route == "finals" else (200, "null")) as url:
        remote = HttpBackend(url, threading.Event())
        with pytest.raises(BadInput, match=f"HTTP {status}"):
            remote.add_finals(problem(), RUN, finals({"BLOCK": 2}), lease="a")
        remote.finish("a", "refused")
        remote.close()
    assert [path.parent.name for path in data_folder().rglob("*.json")] == ["refused"]


def test_a_gateway_that_has_lost_the_route_is_an_outage_and_no_refusal(monkeypatch):
    monkeypatch.setattr("tiletune.backends.outbox.LONGEST_PAUSE_SECONDS", 0.01)
    answers = itertools.chain([(404, '{"detail": "Not Found"}')] * 40, itertools.repeat((200, "null")))
    with gateway(lambda route: next(answers)) as url, contextlib.closing(HttpBackend(url, threading.Event())) as remote:
        remote.finish("a", None)
    assert list(data_folder().rglob("*.json")) == []


def test_a_command_notices_another_programs_answer():
    with gateway(lambda route: (200, '{"hello": 1}')) as url:
        assert (
            tiletune("jobs", "--url", url).stderr
            == f"error: {url} did not answer as a tiletune service does; check the URL\n"
        )
