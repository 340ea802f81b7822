"""Keeps passwords out of whatever names an address."""

import re

_PARAMETER = re.compile(r"""(password|passwd|pwd|secret|(?<=[?&;])(pass|token))(\s*(=|%3D)|["']\s*:)""", re.IGNORECASE)
_SCHEME = re.compile(r"[\w+]+://")
_USER = re.compile(r"[\w.-]*:(?=.*@)", re.DOTALL)


def has_password_parameter(address: str) -> bool:
    return _PARAMETER.search(address) is not None


def may_hold_password(address: str) -> bool:
    """A password may hold any character, so whatever stands between a colon and a later @ may be one."""
    rest = address.removeprefix(_scheme(address))
    return "@" in rest.partition(":")[2] or has_password_parameter(rest)


def masked(address: str) -> str:
    """The address, or only its beginning if it may hold a password."""
    return beginning(address) if may_hold_password(address) else address


def beginning(address: str) -> str:
    """The scheme and the user. Nothing later is safe to show, as only the writer knows where a password ends."""
    scheme = _scheme(address)
    user = _USER.match(address, len(scheme))
    return f"{scheme}{user[0]}***@..." if scheme and user else f"{scheme}***"


def _scheme(address: str) -> str:
    return found[0] if (found := _SCHEME.match(address)) else ""
