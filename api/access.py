"""Who may do what: each token has a role. With no tokens, programs on this machine may do everything."""

import functools
import hashlib
from collections.abc import Mapping
from enum import IntEnum
from urllib.parse import urlsplit

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from tiletune.core.addresses import is_loopback
from tiletune.core.errors import BadInput
from tiletune.core.limits import LARGEST_BODY

_PROXY_HEADERS = frozenset({b"forwarded", b"x-forwarded-for", b"x-forwarded-host", b"x-real-ip"})


class Role(IntEnum):
    """Each may do all that the lower ones may."""

    CLIENT = 1
    WORKER = 2
    OPERATOR = 3


def tokens_from(environment: Mapping[str, str]) -> dict[str, Role]:
    listed = {
        Role.OPERATOR: [environment.get("TILETUNE_TOKEN", "")],
        Role.WORKER: environment.get("TILETUNE_WORKER_TOKENS", "").split(","),
        Role.CLIENT: environment.get("TILETUNE_CLIENT_TOKENS", "").split(","),
    }
    tokens: dict[str, Role] = {}
    for role, words in listed.items():
        for token in filter(None, map(str.strip, words)):
            if tokens.setdefault(token, role) is not role:
                roles = f"{tokens[token].name} and {role.name}".lower()
                raise BadInput(f"one token is given for the roles {roles}; give each role its own")
    return tokens


def role_needed(method: str, path: str) -> Role:
    if path.startswith("/v1/work/"):
        return Role.WORKER
    return Role.CLIENT if method in ("GET", "HEAD") or path == "/v1/misses" else Role.OPERATOR


class Access:
    """Refuses a request from its headers alone, before any of its body is read."""

    def __init__(self, app: ASGIApp, tokens: Mapping[str, Role]) -> None:
        # Looked up by hash, so that the time of a comparison says nothing of a token.
        self._app, self._roles = app, {_hash(f"Bearer {token}".encode()): role for token, role in tokens.items()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" and scope["path"] != "/healthz" else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        headers: dict[bytes, bytes] = dict(scope["headers"])
        if self._roles:
            role = self._roles.get(_hash(headers.get(b"authorization", b"")))
            if role is None:
                message = "this service needs a token: set TILETUNE_TOKEN, or send `Authorization: Bearer TOKEN`"
                if b"authorization" in headers:
                    message = "this service does not know the token that was sent; check TILETUNE_TOKEN"
                return JSONResponse({"detail": message}, 401, {"WWW-Authenticate": "Bearer"})
            if role < (needed := role_needed(scope["method"], scope["path"])):
                asked = f"{scope['method']} {scope['path']!a:.100}"
                message = (
                    f"{asked} needs the {needed.name.lower()} role, and the token has the {role.name.lower()} role"
                )
                return JSONResponse({"detail": message}, 403)
        elif not _is_local(headers):
            message = "without a token this service answers only its own machine; start it with TILETUNE_TOKEN set"
            return JSONResponse({"detail": message}, 403)
        if b"transfer-encoding" in headers:
            return JSONResponse({"detail": "send the body with a Content-Length"}, 411)
        if int(headers.get(b"content-length", 0)) > LARGEST_BODY:
            return JSONResponse({"detail": f"the body must be at most {LARGEST_BODY} bytes"}, 413)
        return None


def _hash(text: bytes) -> bytes:
    return hashlib.sha256(text).digest()


def _is_local(headers: Mapping[bytes, bytes]) -> bool:
    """A proxy and a browser showing a foreign page both connect from loopback; their headers give them away."""
    host = headers.get(b"host", b"")
    is_foreign_page = headers.get(b"origin", b"http://" + host) != b"http://" + host or (
        headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site")
        and headers.get(b"sec-fetch-dest") != b"document"
    )
    return _names_loopback(host) and not is_foreign_page and _PROXY_HEADERS.isdisjoint(headers)


@functools.lru_cache(16)
def _names_loopback(host: bytes) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host.decode()}").hostname or "")
    except ValueError:
        return False
