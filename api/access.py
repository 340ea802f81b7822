"""Who may use the service: anyone with its token, or, if it has none, programs on this machine."""

import hmac
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from tiletune.core.addresses import is_loopback

LARGEST_BODY = 2**20
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


class Access:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> JSONResponse | None:
        if path == "/healthz":
            return None
        if self._token:
            offered = headers.get("authorization", "").encode("latin-1")
            if not hmac.compare_digest(offered, f"Bearer {self._token}".encode()):
                message = "this service needs its token: set TILETUNE_TOKEN, or send `Authorization: Bearer TOKEN`"
                return JSONResponse({"detail": message}, 401, {"WWW-Authenticate": "Bearer"})
        elif not _is_local(headers):
            message = "without a token this service answers only its own machine; start it with TILETUNE_TOKEN set"
            return JSONResponse({"detail": message}, 403)
        if "transfer-encoding" in headers:
            return JSONResponse({"detail": "send the body with a Content-Length"}, 411)
        if int(headers.get("content-length", 0)) > LARGEST_BODY:
            return JSONResponse({"detail": f"the body must be at most {LARGEST_BODY} bytes"}, 413)
        return None


def _is_local(headers: Headers) -> bool:
    """A proxy and a browser showing a foreign page both connect from loopback; their headers give them away."""
    host = headers.get("host", "")
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    same_origin = headers.get("origin", f"http://{host}") == f"http://{host}"
    return is_loopback(name) and same_origin and not any(header in headers for header in _PROXY_HEADERS)
