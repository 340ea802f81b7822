"""Reads numbers as people and spreadsheets write them, and refuses those that have two readings."""

import re

from tiletune.core.axes import Axis
from tiletune.core.errors import BadInput

_SEPARATORS = ",.'’ \u00a0\u2009\u202f"
_GROUPED = re.compile(
    rf"[+-]?[1-9][0-9]{{0,2}}(?P<mark>[{_SEPARATORS}])([0-9]{{2,3}}(?P=mark))*[0-9]{{3}}((?!(?P=mark))[.,][0-9]+)?\s*%?"
)
_POINT_AND_THREE_DIGITS = re.compile(r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}\s*%?")
_FRACTION = re.compile(r"[+-]?[0-9]*(?P<mark>[.,])[0-9]+([eE][+-]?[0-9]+)?\s*%?")
# No value of a list begins with a needless zero, but a group of thousands may.
_PADDED_GROUP = re.compile(r"[0-9][,\s]+0[0-9]")
_DECIMAL_COMMA_BELOW_ONE = re.compile(r"0,[0-9]+%?")


def decimal_mark(text: str) -> str | None:
    """The point or comma of a fraction that cannot be a whole number with a thousands separator."""
    fraction = _FRACTION.fullmatch(text)
    return fraction["mark"] if fraction and not _GROUPED.fullmatch(text) else None


def check_one(axis: Axis, text: str, point_is_decimal: bool = True) -> None:
    """Refuses thousands separators. Unless `point_is_decimal`, 1.000 may have one."""
    if axis.kind not in ("float", "any") or text in axis.choices or not _GROUPED.fullmatch(text := text.strip()):
        return
    if not (point_is_decimal and _POINT_AND_THREE_DIGITS.fullmatch(text)):
        raise BadInput(f"axis {axis.name!r}: {text!r:.60} may have a thousands separator; {_remedy(text)}")


def check_list(axis: Axis, text: str) -> None:
    """Refuses a list of values that may be one number. Sizes such as 64,128 are a list."""
    if axis.kind not in ("int", "float", "any") or not re.search(r"[,\s]", text := text.strip()):
        return
    is_doubtful = bool(_PADDED_GROUP.search(text) and re.fullmatch(r"[-+.,%eE\s0-9]+", text))
    if _GROUPED.fullmatch(text):
        digits = re.sub("[^0-9]", "", text)
        is_power_of_two = int(digits[:30]).bit_count() == 1
        is_doubtful |= axis.kind == "float" or is_power_of_two or not re.fullmatch("[-+, 0-9]+", text)
    if is_doubtful or (axis.kind == "float" and _DECIMAL_COMMA_BELOW_ONE.fullmatch(text)):
        raise BadInput(
            f"axis {axis.name!r}: {text!r:.60} could be one number or several; write a number with no thousands "
            "separator and a decimal point, as in 1000 or 0.5, and put a comma and a space between several"
        )


def _remedy(text: str) -> str:
    if whole_or_fraction := re.fullmatch(r"([+-]?[0-9]+)[.,]([0-9]{3})(\s*%?)", text):
        whole, rest, unit = whole_or_fraction.groups()
        return f"write {whole}{rest}{unit} or {whole}.{rest}0{unit}"
    return "write it without any, as in 1234.5"
