"""The key under which a process remembers a launch's config.

It is computed on every launch, so it is a function with the kernel's own parameters, written for the kinds of argument
that the kernel has been given. With an argument of a new kind it fails, or makes a key that is not known yet.
"""

import math
import numbers
import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from torch.utils.weak import WeakIdKeyDictionary

from tiletune.client.autotuning.dtypes import is_nested, nested_dtypes
from tiletune.client.autotuning.kernel import Arguments, AutotunedKernel
from tiletune.client.autotuning.space import as_scalar
from tiletune.client.device import index_reader

_CLASS, _DTYPE, _NESTED = "_tt_type({0})", "{0}.dtype", "_tt_nested({0})"
_EITHER = "_tt_getattr({0}, 'dtype', {0}.__class__)"
_VALUE, _IDENTITY = "{0}", "_tt_identity({0})"
_ROUNDED = "(({0} - 1).bit_length() if _tt_type({0}) is _tt_int and {0} > 0 else _tt_rounded({0}))"
_GENERALITY = (_CLASS, _DTYPE, _EITHER, _NESTED, _VALUE, _IDENTITY)

_tokens: Any = WeakIdKeyDictionary()


def identity(value: Any) -> Hashable:
    """Equal where Triton takes two values for one key. Tensors count as objects, and are not kept alive."""
    if isinstance(value, tuple | list):
        return tuple(map(identity, value))
    if hasattr(value, "data_ptr"):
        return _tokens.get(value) or _tokens.setdefault(value, object())  # type: ignore[no-any-return]
    return value if isinstance(value, Hashable) else as_scalar(value)


class KeySource(NamedTuple):
    """What it takes to compute a launch's key inside another function."""

    parameters: list[str]
    expression: Callable[[Mapping[str, str]], str]
    """It takes the variable that holds each parameter which was passed."""
    scope: dict[str, Any]


class KeyFunctions(NamedTuple):
    of_launch: Callable[..., Any]
    """It takes the launch's arguments."""
    of_bucket: Callable[[Any], Hashable]
    """It takes a launch's key, and rounds the ranged sizes in it."""
    ranged_values: Callable[[Any], Hashable]
    """Those of the ranged keys, from a launch's key."""
    source: KeySource | None = None
    """That of `of_launch`."""


class Keys:
    def __init__(self) -> None:
        self._written: tuple[list[str], KeyFunctions] | None = None

    def functions_for(self, kernel: AutotunedKernel, arguments: Arguments) -> KeyFunctions:
        """Ones that suit these arguments, and those seen before."""
        written = self._written
        forms = [_form_of_type(arguments.get(name)) for name in kernel.variables]
        forms += [_form_of_value(arguments.get(key)) for key in kernel.by_value]
        if written is not None:
            forms = list(map(_covering, forms, written[0]))
        if written is None or forms != written[0]:
            self._written = written = forms, self._write(kernel, forms)
        return written[1]

    def _write(self, kernel: AutotunedKernel, forms: list[str]) -> KeyFunctions:
        current_gpu = index_reader()
        # A remembered config may leave `num_ctas` out, so a caller's would replace it unnoticed.
        added = [] if "num_ctas" in kernel.parameters else ["num_ctas"]
        parameters, axes = [*kernel.parameters, *added], kernel.own_options.axes
        scope: dict[str, Any] = {
            "_tt_own": object(),
            "_tt_own_bucket": object(),
            "_tt_int": int,
            "_tt_rounded": _rounded,
            "_tt_gpu": current_gpu,
            "_tt_type": type,
            "_tt_getattr": getattr,
            "_tt_nested": nested_dtypes,
            "_tt_identity": identity,
            "_tt_axes": list(axes.values()),
            **{f"_tt_default_{name}": kernel.defaults.get(name, ...) for name in parameters},
        }
        leading = ["_tt_own", *(["_tt_gpu()"] if current_gpu else [])]
        keyed = list(zip(forms, [*kernel.variables, *kernel.by_value], strict=True))

        def expression(passed: Mapping[str, str]) -> str:
            held = {name: passed.get(name, f"_tt_default_{name}") for name in parameters}
            everything = ", ".join(f"{name!r}: {held[name]}" for name in kernel.parameters)
            parts = [*leading, *(form.format(held[name]) for form, name in keyed)]
            parts += [f"_tt_axes[{at}](_tt_all{'' if at else f' := {{{everything}}}'})" for at in range(len(axes))]
            return f"({', '.join([*parts, *(held[name] for name in added)])},)"

        defaults = "".join(f"{name}=_tt_default_{name}, " for name in parameters)
        source = KeySource(parameters, expression, dict(scope))
        exec(f"def key({defaults}**_tt_options): return {expression({name: name for name in parameters})}", scope)
        first_axis = len(leading) + len(keyed)
        first_value = first_axis - len(kernel.by_value)
        ranged = [first_value + at for at, name in enumerate(kernel.by_value) if name in kernel.own_options.ranged]
        sizes = {*ranged, *range(first_axis, first_axis + len(axes))}
        names = [f"p{at}" for at in range(first_axis + len(axes) + len(added))]
        rounded = ["_tt_own_bucket", *(_ROUNDED.format(n) if at in sizes else n for at, n in enumerate(names) if at)]
        exec(f"def bucket(key): {', '.join(names)}, = key; return ({', '.join(rounded)},)", scope)
        ranged_values = operator.itemgetter(*ranged) if ranged else lambda key: ()
        return KeyFunctions(scope["key"], scope["bucket"], ranged_values, source)


def _rounded(size: Any) -> int | None:
    """The power of two of its bucket. None for what is no size, which the lookup refuses."""
    size = getattr(size, "value", size)
    if not isinstance(size, numbers.Real) or not math.isfinite(size):
        return None
    return (max(1, math.ceil(float(size))) - 1).bit_length()


def _covering(*forms: str) -> str:
    return _EITHER if set(forms) == {_CLASS, _DTYPE} else max(forms, key=_GENERALITY.index)


def _form_of_type(value: Any) -> str:
    return _NESTED if is_nested(value) else _DTYPE if hasattr(value, "data_ptr") else _CLASS


def _form_of_value(value: Any) -> str:
    """Other objects may be unhashable, or too big to keep alive."""
    return _VALUE if value is None or type(value) in (bool, int, float, str) else _IDENTITY
