"""Requests to the service, with the standard library alone."""

import contextlib
import functools
import json
import os
import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode, urlsplit

from tiletune.core import wire
from tiletune.core.addresses import is_loopback
from tiletune.core.errors import BadInput, Denied, NotFound, QueueFull, TiletuneError, Unavailable

if TYPE_CHECKING:
    from urllib.request import OpenerDirector

_REFUSALS = {401: Denied, 403: Denied, 404: NotFound, 429: QueueFull}
_NO_SUCH_ROUTE = ("Not Found", "Method Not Allowed")


def get(url: str, route: str, parameters: Mapping[str, object], timeout: float) -> bytes:
    return _request(url, "GET", route, parameters, None, timeout)


def call(url: str, method: str, route: str, body: object, timeout: float, /, **parameters: object) -> Any:
    """Sends `body` as JSON, unless it is None, and returns the parsed answer."""
    content = _request(url, method, route, parameters, None if body is None else wire.dumps(body), timeout)
    try:
        return json.loads(content)
    except ValueError as error:
        raise not_our_service(url) from error


def not_our_service(url: str) -> Unavailable:
    return Unavailable(f"{url} did not answer as a tiletune service does; check the URL")


def _request(
    url: str, method: str, route: str, parameters: Mapping[str, object], body: bytes | None, timeout: float
) -> bytes:
    import http.client
    import urllib.error
    import urllib.request

    given = {name: value for name, value in parameters.items() if value is not None}
    query = f"?{urlencode(given, errors='replace')}" if given else ""
    token = os.environ.get("TILETUNE_TOKEN", "").strip()
    if not token.isprintable():
        raise BadInput("TILETUNE_TOKEN holds a line break or another unprintable character; correct it")
    try:
        address = urlsplit(url)
        if address.scheme not in ("http", "https") or not address.hostname:
            raise ValueError("it must look like http://HOST:PORT")
        headers = {"Accept-Encoding": "gzip", "Content-Type": "application/json"}
        request = urllib.request.Request(f"{url.rstrip('/')}{route}{query}", body, headers, method=method)
        if token:
            request.add_unredirected_header("Authorization", f"Bearer {token}".encode().decode("latin-1"))
        try:
            response = _opener(is_loopback(address.hostname)).open(request, timeout=timeout)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            content = bytes(response.read())
        if response.headers.get("Content-Encoding") == "gzip":
            content = zlib.decompress(content, 16 + zlib.MAX_WBITS)
    except (ValueError, http.client.InvalidURL) as error:
        raise BadInput(f"cannot use the service URL {url!r}: {error}") from error
    except (OSError, http.client.HTTPException, zlib.error) as error:
        cause = getattr(error, "reason", error)
        raise Unavailable(f"cannot reach the service at {url} ({cause}); start it with `tiletune serve`") from error
    if response.status >= 300:
        raise _refusal(url, response.status, content)
    return content


@functools.cache
def _opener(direct: bool) -> "OpenerDirector":
    import urllib.request

    # A proxy cannot reach this machine's loopback.
    return urllib.request.build_opener(urllib.request.ProxyHandler({} if direct else None))


def _refusal(url: str, status: int, body: bytes) -> TiletuneError:
    message = f"the service at {url} answered with HTTP {status}; check the URL"
    with contextlib.suppress(ValueError, KeyError, TypeError):
        if (detail := json.loads(body)["detail"]) not in _NO_SUCH_ROUTE:
            return (Unavailable if status >= 500 else _REFUSALS.get(status, BadInput))(str(detail))
    # The answer is a proxy's, or another program's.
    return (
        BadInput(message)
        if status in (400, 413, 422)
        else Denied(message)
        if status in (401, 403)
        else Unavailable(message)
    )
