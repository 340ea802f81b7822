"""Where the commands send an operator's requests: a service, or a database. Both answer with the same JSON."""

import atexit
import json
from typing import TYPE_CHECKING, Any, Protocol

from tiletune.cli import machine, options
from tiletune.client.winners import http
from tiletune.core import codec, snapshots
from tiletune.core.jobs import JobRequest, JobState
from tiletune.core.kernel_spec import KernelSpec
from tiletune.core.names import full_name
from tiletune.core.overrides import Pin

if TYPE_CHECKING:
    from tiletune.store import Store

REQUEST_SECONDS = 60
_PAGE = 1000
_KNOWN_ANSWERS = ({"items", "next"}, {"state", "waiting"}, {"match", "config"}, {"winners_changed"})

Document = dict[str, Any]


class Desk(Protocol):
    def specs(self) -> list[KernelSpec]: ...

    def devices(self) -> list[Document]: ...

    def workers(self) -> list[Document]: ...

    def submit(self, request: JobRequest) -> Document: ...

    def job(self, job_id: int) -> Document: ...

    def jobs(self, state: JobState | None, limit: int) -> list[Document]: ...

    def cancel(self, job_id: int) -> Document: ...

    def pins(self) -> list[Document]: ...

    def pin(self, pin: Pin) -> Document: ...

    def set_withdrawn(self, worker: str, withdrawn: bool) -> Document: ...


def open_desk(url: str | None, db: str | None) -> Desk:
    if url := options.service_url(url, db):
        return ServiceDesk(url)
    from tiletune.store import Store

    store = Store(db)
    atexit.register(store.database.close)
    return DatabaseDesk(store)


def spec_of(desk: Desk, kernel: str) -> KernelSpec:
    specs = {spec.name: spec for spec in desk.specs()}
    return specs[full_name(kernel, specs)]


class ServiceDesk:
    def __init__(self, url: str) -> None:
        self._url = url

    def specs(self) -> list[KernelSpec]:
        return [snapshots.spec_from_json(item) for item in self._all("/v1/kernels")]

    def devices(self) -> list[Document]:
        return self._all("/v1/devices")

    def workers(self) -> list[Document]:
        return self._all("/v1/workers")

    def submit(self, request: JobRequest) -> Document:
        return self._call("POST", "/v1/jobs", request)

    def job(self, job_id: int) -> Document:
        return self._call("GET", f"/v1/jobs/{job_id}")

    def jobs(self, state: JobState | None, limit: int) -> list[Document]:
        return list(self._call("GET", "/v1/jobs", state=state, limit=limit)["items"])

    def cancel(self, job_id: int) -> Document:
        return self._call("DELETE", f"/v1/jobs/{job_id}")

    def pins(self) -> list[Document]:
        return self._all("/v1/pins")

    def pin(self, pin: Pin) -> Document:
        return self._call("PUT", "/v1/pins", pin)

    def set_withdrawn(self, worker: str, withdrawn: bool) -> Document:
        return self._call("PUT", "/v1/withdrawals", {"worker": worker, "withdrawn": withdrawn})

    def _call(self, method: str, route: str, body: object = None, **parameters: object) -> Document:
        answer = http.call(self._url, method, route, body, REQUEST_SECONDS, **parameters)
        if not (isinstance(answer, dict) and any(keys <= answer.keys() for keys in _KNOWN_ANSWERS)):
            raise http.not_our_service(self._url)
        return answer

    def _all(self, route: str) -> list[Document]:
        items, cursor = [], 0
        while cursor is not None:
            page = self._call("GET", route, cursor=cursor, limit=_PAGE)
            items += page["items"]
            cursor = page["next"]
        return items


class DatabaseDesk:
    def __init__(self, store: "Store") -> None:
        self._store = store

    def specs(self) -> list[KernelSpec]:
        with self._store.current_view() as view:
            return view.specs

    def devices(self) -> list[Document]:
        with self._store.current_view() as view:
            return [_document(device) for device in view.devices]

    def workers(self) -> list[Document]:
        return [_document(worker) for worker in self._store.queue.workers()]

    def submit(self, request: JobRequest) -> Document:
        return _document(self._store.queue.submit(request))

    def job(self, job_id: int) -> Document:
        return _document(self._store.queue.job(job_id))

    def jobs(self, state: JobState | None, limit: int) -> list[Document]:
        return [_document(job) for job in self._store.queue.jobs(None, limit, state)]

    def cancel(self, job_id: int) -> Document:
        return _document(self._store.queue.cancel(job_id))

    def pins(self) -> list[Document]:
        with self._store.current_view() as view:
            return [_document(winner) for winner in view.pins]

    def pin(self, pin: Pin) -> Document:
        with self._store.current_view() as view:
            self._store.pin(problem := pin.problem(view), pin.config)
        machine.update_cache(self._store)
        with self._store.current_view() as view:
            return _document(view.answer_for(problem))

    def set_withdrawn(self, worker: str, withdrawn: bool) -> Document:
        outcome = self._store.set_withdrawn(worker, withdrawn)
        machine.update_cache(self._store)
        return _document(outcome)


def _document(record: object) -> Document:
    # Times in UTC end in Z, as the service writes them.
    return dict(json.loads(codec.dumps(record), object_hook=_with_zulu_times))


def _with_zulu_times(fields: Document) -> Document:
    times = (name for name in ("created_at", "ended_at", "seen_at", "tuned_at") if isinstance(fields.get(name), str))
    return fields | {name: fields[name].replace("+00:00", "Z") for name in times}
