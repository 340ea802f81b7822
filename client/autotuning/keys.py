"""The key under which a process remembers a launch's config.

It is computed on every launch, so it is a function with the kernel's own parameters, written for the kinds of argument
that the kernel has been given. With an argument of a new kind it fails, or makes a key that is not known yet.
"""

from collections.abc import Callable, Hashable
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from tiletune.client.autotuning.dtypes import is_nested, nested_dtypes
from tiletune.client.autotuning.kernel import Arguments, AutotunedKernel
from tiletune.client.autotuning.space import as_scalar
from tiletune.client.device import index_reader

_CLASS, _DTYPE, _NESTED = "_tt_type({0})", "{0}.dtype", "_tt_nested({0})"
_EITHER = "_tt_getattr({0}, 'dtype', {0}.__class__)"
_VALUE, _IDENTITY = "{0}", "_tt_identity({0})"
_GENERALITY = (_CLASS, _DTYPE, _EITHER, _NESTED, _VALUE, _IDENTITY)

_tokens: Any = WeakIdKeyDictionary()


def identity(value: Any) -> Hashable:
    """Equal where Triton takes two values for one key. Tensors count as objects, and are not kept alive."""
    if isinstance(value, tuple | list):
        return tuple(map(identity, value))
    if hasattr(value, "data_ptr"):
        return _tokens.get(value) or _tokens.setdefault(value, object())  # type: ignore[no-any-return]
    return value if isinstance(value, Hashable) else as_scalar(value)


class Keys:
    def __init__(self) -> None:
        self._written: tuple[list[str], Callable[..., Hashable]] | None = None

    def function_for(self, kernel: AutotunedKernel, arguments: Arguments) -> Callable[..., Hashable]:
        """One that suits these arguments, and those seen before."""
        written = self._written
        forms = [_form_of_type(arguments.get(name)) for name in kernel.variables]
        forms += [_form_of_value(arguments.get(key)) for key in kernel.by_value]
        if written is not None:
            forms = list(map(_covering, forms, written[0]))
        if written is None or forms != written[0]:
            self._written = written = forms, self._write(kernel, forms)
        return written[1]

    def _write(self, kernel: AutotunedKernel, forms: list[str]) -> Callable[..., Hashable]:
        current_gpu = index_reader()
        scope: dict[str, Any] = {
            "_tt_own": object(),
            "_tt_gpu": current_gpu,
            "_tt_type": type,
            "_tt_getattr": getattr,
            "_tt_nested": nested_dtypes,
            "_tt_identity": identity,
            "_tt_axes": list(kernel.own_options.axes.values()),
            "_tt_defaults": {name: kernel.defaults.get(name, ...) for name in kernel.parameters},
        }
        parts = ["_tt_own", *(["_tt_gpu()"] if current_gpu else [])]
        parts += [form.format(name) for form, name in zip(forms, [*kernel.variables, *kernel.by_value], strict=True)]
        parts += [f"_tt_axes[{index}](_tt_all)" for index in range(len(kernel.own_options.axes))]
        parameters = "".join(f"{name}=_tt_defaults[{name!r}], " for name in kernel.parameters)
        if "num_ctas" not in kernel.parameters:
            # A remembered config may leave it out, so a caller's would replace it unnoticed.
            parameters, parts = f"{parameters}num_ctas=..., ", [*parts, "num_ctas"]
        everything = ", ".join(f"{name!r}: {name}" for name in kernel.parameters) if kernel.own_options.axes else None
        gathering = f"_tt_all = {{{everything}}}; " if everything else ""
        exec(f"def key({parameters}**_tt_options): {gathering}return ({', '.join(parts)},)", scope)
        return scope["key"]  # type: ignore[no-any-return]


def _covering(*forms: str) -> str:
    return _EITHER if set(forms) == {_CLASS, _DTYPE} else max(forms, key=_GENERALITY.index)


def _form_of_type(value: Any) -> str:
    return _NESTED if is_nested(value) else _DTYPE if hasattr(value, "data_ptr") else _CLASS


def _form_of_value(value: Any) -> str:
    """Other objects may be unhashable, or too big to keep alive."""
    return _VALUE if value is None or type(value) in (bool, int, float, str) else _IDENTITY
