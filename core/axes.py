"""An axis of a kernel's shape: which values it takes, and how they fall into buckets."""

import math
import re
from dataclasses import dataclass
from typing import Any, Literal

from tiletune.core.caching import cached
from tiletune.core.errors import BadInput
from tiletune.core.values import LONGEST_TEXT, Scalar, spell

LARGEST_SIZE = 2**40
_MOST_REMEMBERED = 1024

_DTYPE_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "fp32": "float32",
    "f32": "float32",
    "float": "float32",
}
_TYPES = {"int": int, "float": float, "bool": bool}
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
# "4.0" is how spreadsheets save 4. "4.096" and "4.000" may be thousands, so they do not match.
_WHOLE_NUMBER = re.compile(r"([+-]?[0-9]{1,30})(\.0{1,2})?")
_INTEGER = re.compile(r"[+-]?[0-9]+")
_DECIMAL = re.compile(r"[+-]?([0-9]+\.[0-9]*|\.?[0-9]+)([eE][+-]?[0-9]+)?")
_WORDS: dict[str, Scalar] = {"true": True, "false": False, "none": "none", "null": "none"}


@dataclass(frozen=True)
class Axis:
    """A *fixed* axis must match; a `ranged` one may borrow from a neighbour.

    A `bucketed` axis varies from call to call, so it is rounded up to the next of its `edges`, or to a power of two.
    An axis with no `default` is required. One of kind `any` takes a number, a boolean or text, and reads text
    that spells a number or a boolean as that, since a query or a command line cannot tell them apart.
    """

    name: str
    kind: Literal["int", "float", "bool", "text", "dtype", "any"] = "int"
    ranged: bool = False
    bucketed: bool = False
    default: Scalar = None
    choices: tuple[Scalar, ...] = ()
    edges: tuple[int | float, ...] = ()
    maximum: int | float = LARGEST_SIZE
    multiple_of: int = 1

    def __post_init__(self) -> None:
        # Declarations often give lists, which would make the axis unhashable, and unequal to its stored form.
        object.__setattr__(self, "choices", tuple(self.choices))
        object.__setattr__(self, "edges", tuple(self.edges))
        if self.kind not in (*_TYPES, "text", "dtype", "any"):
            raise BadInput(f"the kind of axis {self.name!r} must be int, float, bool, text, dtype or any")
        if self.ranged and self.kind not in ("int", "float"):
            raise BadInput(f"axis {self.name!r} is ranged, so its kind must be int or float")
        if self.bucketed and not self.ranged:
            raise BadInput(f"axis {self.name!r} is bucketed, so it must be ranged too")

    def parse(self, raw: object) -> Any:
        """The canonical value of `raw`, which may be typed text, JSON or a torch dtype."""
        if type(raw) is str and raw in self._parsed:
            return self._parsed[raw]
        value = raw if type(raw) is _TYPES.get(self.kind) else self._convert(raw)
        if value is None or not self._accepts(value):
            raise BadInput(f"axis {self.name!r} must be {self.expectation()}, not {str(raw)[:60]!r}")
        if type(raw) is str and len(raw) <= LONGEST_TEXT and len(self._parsed) < _MOST_REMEMBERED:
            self._parsed[raw] = value
        return value

    def bucket(self, value: Any) -> Any:
        if not self.bucketed:
            return value
        for edge in self.edges:
            if value <= edge:
                return edge
        if self.kind == "int":
            return 1 << (value - 1).bit_length()
        return 2.0 ** math.ceil(math.log2(value))

    def identity(self, value: Any) -> Any:
        """One spelling for the values of a bucket. 1, 1.0 and true share one, as they share a key in Triton."""
        if self.kind == "any" and (isinstance(value, bool) or (isinstance(value, float) and value.is_integer())):
            return int(value)
        return self.bucket(value)

    def expectation(self) -> str:
        if self.choices:
            return "one of " + ", ".join(spell(choice) for choice in self.choices)
        if self.kind == "int":
            noun = "a whole number" if self.multiple_of == 1 else f"a multiple of {self.multiple_of}"
            return f"{noun} from {self.multiple_of} to {'2^40' if self.maximum == LARGEST_SIZE else int(self.maximum)}"
        if self.kind == "float":
            return f"a number above 0 and at most {self.maximum:g}"
        text = f"1 to {LONGEST_TEXT} printable characters"
        anything = "a number, true, false or short text"
        return {"bool": "true or false", "text": text, "dtype": "a dtype", "any": anything}[self.kind]

    @cached
    def _parsed(self) -> dict[str, Any]:
        return {}

    def _convert(self, raw: object) -> Scalar:
        if raw is None and self.kind == "any":
            return "none"
        if raw is None or isinstance(raw, (list, dict)):
            return None
        text = str(raw).strip()
        if self.kind == "any":
            return _scalar(text)
        if self.kind == "int":
            whole = _WHOLE_NUMBER.fullmatch(text)
            return int(whole[1]) if whole else None
        if self.kind == "float":
            try:
                return float(text[:-1]) / 100 if text.endswith("%") else float(text)
            except ValueError:
                return None
        if self.kind == "bool":
            return _BOOLEANS.get(text.lower())
        if self.kind == "dtype":
            name = text.lower().removeprefix("torch.")
            return _DTYPE_ALIASES.get(name, name)
        return next((choice for choice in self.choices if str(choice).lower() == text.lower()), text)

    def _accepts(self, value: Any) -> bool:
        if self.choices:
            return value in self.choices
        if self.kind in ("int", "float"):
            return bool(0 < value <= self.maximum and (self.kind == "float" or value % self.multiple_of == 0))
        return not isinstance(value, str) or (0 < len(value) <= LONGEST_TEXT and value.isprintable())


def _scalar(text: str) -> Scalar:
    if len(text) > LONGEST_TEXT:
        return None
    if _INTEGER.fullmatch(text):
        return int(text)
    # JSON has no infinity, so that stays text.
    if _DECIMAL.fullmatch(text) and math.isfinite(number := float(text)):
        return number
    return _WORDS.get(text.lower(), text)
