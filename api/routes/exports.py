"""Results as a file."""

import tempfile
from collections.abc import Iterator

from fastapi import APIRouter
from fastapi.responses import StreamingResponse

from tiletune.api.state import Service
from tiletune.core.snapshots import Form
from tiletune.store import Store

router = APIRouter(prefix="/v1")

_CHUNK_BYTES = 2**18


@router.get(
    "/export",
    response_class=StreamingResponse,
    responses={200: {"content": {"application/json": {"schema": {"type": "object"}}, "text/csv": {}}}},
)
def export(
    service: Service, form: Form = Form.WINNERS, kernel: str | None = None, device: str | None = None
) -> StreamingResponse:
    """What `tiletune export` writes: a snapshot of the winners, the same with all trials, or the trials as CSV."""
    return download(service.store, form, kernel, device)


def download(
    store: Store, form: Form, kernel: str | None = None, device: str | None = None, problem_id: int | None = None
) -> StreamingResponse:
    """It is written to a file first, so that a slow reader holds no database connection."""
    file = tempfile.TemporaryFile()  # noqa: SIM115  The response closes it.
    try:
        store.export(form, file.write, kernel=kernel, device=device, problem_id=problem_id)
    except BaseException:
        file.close()
        raise

    def chunks() -> Iterator[bytes]:
        with file:
            file.seek(0)
            yield from iter(lambda: file.read(_CHUNK_BYTES), b"")

    kind, name = ("text/csv", "trials.csv") if form is Form.CSV else ("application/json", f"{form}.json")
    headers = {"Content-Length": str(file.tell()), "Content-Disposition": f'attachment; filename="{name}"'}
    return StreamingResponse(chunks(), media_type=kind, headers=headers)
