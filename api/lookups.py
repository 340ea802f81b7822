"""The routes that running programs call."""

import hashlib
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response

from tiletune.api.state import Service
from tiletune.core import snapshot
from tiletune.core.errors import BadInput
from tiletune.core.lookup import Answer
from tiletune.core.spec import LOOKUP_PARAMETERS

router = APIRouter()

DeviceName = Annotated[str, Query(min_length=1, description="Letter case, spaces and underscores do not matter")]
Arch = Annotated[str | None, Query(description="Describes a device that the service has not seen, such as sm_90")]
SharedMemory = Annotated[int | None, Query(ge=0, description="Bytes that one program may use")]


@router.get("/v1/best")
def best(
    request: Request,
    service: Service,
    kernel: str,
    device: DeviceName,
    triton: str | None = None,
    source: str | None = None,
    arch: Arch = None,
    shared_memory: SharedMemory = None,
) -> Answer:
    """The best config for a shape. Give the kernel's axes, which `/v1/kernels` lists, as further parameters."""
    axes: dict[str, str] = {}
    for name, value in request.query_params.multi_items():
        if name not in LOOKUP_PARAMETERS and axes.setdefault(name, value) != value:
            raise BadInput(f"axis {name!r} is given twice; give one value")
    view = service.view()
    return view.best(kernel, axes, view.describe(device, arch, shared_memory), triton, source)


@router.get("/v1/snapshot", responses={304: {"description": "The ETag still holds"}})
def winners_snapshot(
    service: Service,
    device: DeviceName,
    arch: Arch = None,
    shared_memory: SharedMemory = None,
    if_none_match: Annotated[str, Header()] = "",
) -> Response:
    """All winners that a client on this device needs."""
    view = service.view()
    content = snapshot.encode(view.snapshot(view.describe(device, arch, shared_memory)))
    etag = f'"{hashlib.sha256(content).hexdigest()[:32]}"'
    if etag in (tag.strip().removeprefix("W/") for tag in if_none_match.split(",")):
        return Response(status_code=304, headers={"ETag": etag})
    return Response(content, media_type="application/json", headers={"ETag": etag})


@router.get("/healthz")
def health(service: Service) -> dict[str, str]:
    """200 while the database answers."""
    service.store.revision()
    return {"status": "ok"}
