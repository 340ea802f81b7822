"""Builds the FastAPI application."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from tiletune.api import jobs, listings, lookups, status_page
from tiletune.api.access import Access
from tiletune.api.state import State
from tiletune.core.errors import BadInput, NotFound, TiletuneError
from tiletune.store import Store


def create_app(store: Store, token: str | None = None) -> FastAPI:
    app = FastAPI(title="tiletune", version="1", redoc_url=None)
    app.state.tiletune = State(store)
    app.add_middleware(Access, token=token)
    app.add_exception_handler(TiletuneError, _refuse)
    app.add_exception_handler(RequestValidationError, _refuse)
    for module in (lookups, listings, jobs, status_page):
        app.include_router(module.router)
    return app


def _refuse(request: Request, error: Exception) -> JSONResponse:
    """Every refusal has the same form: one message in `detail`."""
    message = str(error)
    if isinstance(error, RequestValidationError):
        message = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:5])
    status = (
        404 if isinstance(error, NotFound) else 422 if isinstance(error, BadInput | RequestValidationError) else 503
    )
    return JSONResponse({"detail": message.encode(errors="replace").decode()}, status)
