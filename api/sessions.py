"""A browser's proof that it was given a token. It needs no storage, so every service process accepts it."""

import hmac
import time
from collections.abc import Iterable

COOKIE = "tiletune_session"
LIFETIME_SECONDS = 14 * 86400


def issue(token: str) -> str:
    """The token itself is not in it, as browsers send a cookie to every port of a host."""
    return _signed(token, str(int(time.time()) + LIFETIME_SECONDS))


def token_of(session: str, tokens: Iterable[str]) -> str | None:
    expiry = session.partition(".")[0]
    if session.isascii() and expiry.isdigit() and len(expiry) < 20 and int(expiry) > time.time():
        return next((token for token in tokens if hmac.compare_digest(session, _signed(token, expiry))), None)
    return None


def _signed(token: str, expiry: str) -> str:
    return f"{expiry}.{hmac.digest(token.encode(), f'tiletune session {expiry}'.encode(), 'sha256').hex()}"
