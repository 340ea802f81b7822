"""Trades a token for a session."""

import re
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from tiletune.api import sessions
from tiletune.api.dashboard.rendering import Fields, page

router = APIRouter()

_OWN_PAGE = re.compile(r"[a-z]*(\?.*)?")


@router.get("/login")
def login_page(request: Request, next: str = "") -> Response:
    if not request.app.state.tokens:
        return RedirectResponse("./", 303)
    return page(request, "login.html", next=next, refused=False)


@router.post("/login")
def log_in(request: Request, fields: Fields) -> Response:
    form = dict(fields)
    session, wanted = sessions.issue(form.get("token", "").strip()), form.get("next", "")
    if sessions.token_of(session, request.app.state.tokens) is None:
        return page(request, "login.html", 401, next=wanted, refused=True)
    response = RedirectResponse(f"./{quote(wanted, '?=&%+') if _OWN_PAGE.fullmatch(wanted) else ''}", 303)
    is_https = request.headers.get("origin", "").startswith("https:")
    response.set_cookie(sessions.COOKIE, session, sessions.LIFETIME_SECONDS, secure=is_https, httponly=True)
    return response


@router.post("/logout")
def log_out() -> Response:
    (response := RedirectResponse("login", 303)).delete_cookie(sessions.COOKIE)
    return response
