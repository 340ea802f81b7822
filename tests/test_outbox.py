import queue
import threading

from tests.processes import eventually
from tiletune.core.errors import BadInput, Denied, Unavailable
from tiletune.tuner.outbox import Outbox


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
