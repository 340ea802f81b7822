"""Pickles Triton functions by value, for the tuner's other processes.

Importing their module there would run a script again, or open the GPU, and would not find a nested function.
"""

import ast
import contextlib
import inspect
import io
import linecache
import marshal
import pickle
import pkgutil
import sys
import textwrap
from collections.abc import Callable, Iterable
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

_JIT_OPTIONS = ("version", "do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        import triton.language as tl
        from triton.runtime.jit import JITCallable, JITFunction, KernelInterface

        if isinstance(value, CodeType):  # cloudpickle drops the file's name, by which Triton finds the source.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, tl.dtype):  # Kernels may compare them by identity.
            for name in (name for name, each in vars(tl).items() if each is value):
                return getattr, (tl, name)
        if not (isinstance(value, JITCallable | KernelInterface) and inspect.isfunction(function := value.fn)):
            return super().reducer_override(value)
        if function.__module__.partition(".")[0] == "triton":
            with contextlib.suppress(ImportError, AttributeError, ValueError):
                if pkgutil.resolve_name(path := f"{function.__module__}:{function.__qualname__}") is value:
                    return pkgutil.resolve_name, (path,)
        options = getattr(value, "kwargs", {})  # The interpreter's.
        if isinstance(value, JITFunction):
            options = {name: getattr(value, name) for name in _JIT_OPTIONS} | {"repr": value._repr}
        scope, lines = _named_in_signature(function), inspect.findsource(function)[0]
        return _rebuild, (type(value), function, options, scope, lines, getattr(value, "src", None))


def pack(value: Any) -> bytes:
    pickle.dump(sys.path, content := io.BytesIO())
    Pickler(content).dump(value)
    return content.getvalue()


def unpack(content: bytes) -> Any:
    extend_path(pickle.load(stream := io.BytesIO(content)))
    return pickle.load(stream)


def extend_path(folders: Iterable[str]) -> None:
    """What is pickled by name must be importable."""
    sys.path.extend(folder for folder in folders if folder not in sys.path)


def _named_in_signature(function: Callable[..., Any]) -> dict[str, Any]:
    """Triton reads annotations and defaults from the source, so it needs globals that the bytecode does not name."""
    definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    definition.decorator_list = []
    parts = [definition.args, *(node for node in ast.walk(definition) if isinstance(node, ast.AnnAssign))]
    names = {node.id for part in parts for node in ast.walk(part) if isinstance(node, ast.Name)}
    return {
        name: value
        for name, value in function.__globals__.items()
        if (isinstance(value, ModuleType) and value.__name__ == "triton.language")
        or (name in names and name not in function.__code__.co_varnames)
    }


def _rebuild(
    kind: Any, function: Any, options: dict[str, Any], scope: dict[str, Any], lines: list[str], source: str | None
) -> Any:
    file = function.__code__.co_filename  # It may be edited or gone by now.
    linecache.cache[file] = sum(map(len, lines)), None, lines, file
    function.__globals__.update(scope)
    rebuilt = kind(function, **options)
    if source is not None and rebuilt.src != source:  # A library that writes its kernels from templates.
        rebuilt._unsafe_update_src(source)
    return rebuilt
