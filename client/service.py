"""Requests to the service, with the standard library alone."""

import json
import os
from collections.abc import Mapping
from urllib.parse import urlencode, urlsplit

from tiletune.core.addresses import is_loopback
from tiletune.core.errors import BadInput, TiletuneError


def get(url: str, route: str, parameters: Mapping[str, object], timeout: float) -> bytes:
    import http.client
    import urllib.error
    import urllib.request

    query = urlencode({name: value for name, value in parameters.items() if value is not None})
    try:
        address = urlsplit(url)
        if address.scheme not in ("http", "https") or not address.hostname:
            raise ValueError("it must look like http://HOST:PORT")
        request = urllib.request.Request(f"{url.rstrip('/')}{route}?{query}")
        if token := os.environ.get("TILETUNE_TOKEN"):
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        # A proxy cannot reach this machine's loopback.
        proxies = urllib.request.ProxyHandler({} if is_loopback(address.hostname) else None)
        with urllib.request.build_opener(proxies).open(request, timeout=timeout) as response:
            return bytes(response.read())
    except urllib.error.HTTPError as error:
        raise _refusal(url, error.code, error.read(4096)) from error
    except (ValueError, http.client.InvalidURL) as error:
        raise BadInput(f"cannot use the service URL {url!r}: {error}") from error
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        raise TiletuneError(f"cannot reach the service at {url} ({cause}); start it with `tiletune serve`") from error


def _refusal(url: str, status: int, body: bytes) -> TiletuneError:
    try:
        return BadInput(str(json.loads(body)["detail"]))
    except (ValueError, KeyError, TypeError):
        return TiletuneError(f"the service at {url} answered with HTTP {status}; check the URL")
