"""Writes the function behind `kernel[grid]`, which carries out a hit and leaves all else to the dispatcher.

It has a branch for each way in which the program passes the arguments. That spells out the key and the kernel's call,
so a hit calls no helper and builds no dict. A last branch takes any other launch, with `*` and `**`.
"""

import functools
import keyword
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tiletune.client import resolver
from tiletune.client.autotuning.keys import KeyFunctions, KeySource
from tiletune.compat.errors import is_refusal

_MOST_CALL_FORMS = _MOST_OPTION_LISTS = 4
_MOST_LESSONS = 16
_MOST_STACK_ITEMS = 30
"""For a longer call Python gathers the positional arguments in a tuple, and `args` is one already."""

# A program may hold a launcher whose key function has since been replaced.
_BRANCH = """\
if len(args) == {positional} and {has_keywords} and dispatcher.key is written_for:
    try:
        {binding}
    except KeyError:
        pass
    else:
{hit}
"""
_HIT = """\
try:
    plans = resolver.current_resolver.plans
    plan = plans.get(key := {key}) or dispatcher.settled(plans, key, grid, args, {by_name}, kwargs)
    config, options, names, values, at, fields, count, last = plan
    if dispatcher.configs[at].__dict__ != fields:  # The list or the config was edited in place.
        raise LookupError
except (LookupError, TypeError, AttributeError):
    pass
else:
    dispatcher.last = last
    count[0] += 1
    if config.pre_hook is not None:
        config.pre_hook({{**{by_name}, **kwargs, **options, "grid": grid}})
    try:
{calls}
        if dispatcher.launcher.lessons_left:
            dispatcher.learn(args, kwargs, options)
        return dispatcher.inner.run(*args, **options, **kwargs, grid=grid)
    except Exception as error:  # Arguments that are no keys can call for another binary.
        if not is_refusal(error):
            raise
return dispatcher.resolve(args, kwargs, grid, False)
"""
_ANY_LAUNCH = _HIT.format(
    key="dispatcher.key(*args, **kwargs) if kwargs else dispatcher.key(*args)",
    by_name="dispatcher.by_name(args)",
    calls="",
)


class _CallForm(NamedTuple):
    positional: int
    keywords: frozenset[str]


def names_of(options: Mapping[str, Any]) -> str:
    """As one string, which compares quicker than a tuple."""
    return repr(list(options))


class Launcher:
    """Of one dispatcher and one key function."""

    def __init__(self, dispatcher: Any, keys: KeyFunctions) -> None:
        self._source = keys.source
        self._scope = {"resolver": resolver, "is_refusal": is_refusal}
        self._scope |= {"dispatcher": dispatcher, "written_for": keys.of_launch}
        self._forms: dict[_CallForm, list[str]] = {}
        self._option_lists: dict[str, list[str]] = {}
        self.lessons_left = 0 if keys.source is None else _MOST_LESSONS
        """How many more hits may call `learn`. Some never get a branch, and must not pay for asking for ever."""
        self.function = _define("", self._scope)

    def learn(self, positional: int, keywords: Sequence[str], options: Mapping[str, Any]) -> None:
        """Gives launches like this one a branch, if there is room."""
        if (source := self._source) is None:
            return
        forms, option_lists = dict(self._forms), dict(self._option_lists)  # Another thread may be learning too.
        binds = positional <= len(source.parameters) and set(source.parameters[:positional]).isdisjoint(keywords)
        if binds and len(forms) < _MOST_CALL_FORMS:
            forms.setdefault(_CallForm(positional, frozenset(keywords)), list(keywords))
        if len(option_lists) < _MOST_OPTION_LISTS:
            option_lists[names_of(options)] = list(options)
        if (forms, option_lists) != (self._forms, self._option_lists):
            self._forms, self._option_lists = forms, option_lists
            branches = [_branch(source, form.positional, names, option_lists) for form, names in forms.items()]
            self.function = _define("".join(branches), self._scope | source.scope)


def _branch(source: KeySource, positional: int, keywords: list[str], option_lists: Mapping[str, list[str]]) -> str:
    leading = {name: f"a{at}" for at, name in enumerate(source.parameters[:positional])}
    named = {name: f"k{at}" for at, name in enumerate(keywords)}
    binding = [f"[{', '.join(leading.values())}] = args", *(f"{local} = kwargs[{n!r}]" for n, local in named.items())]
    calls = (
        f"if names == {names!r}: {_call(list(leading.values()), named, options)}"
        for names, options in option_lists.items()
    )
    hit = _HIT.format(
        key=source.expression(leading | named),
        by_name=f"{{{', '.join(f'{name!r}: {local}' for name, local in leading.items())}}}",
        calls=textwrap.indent("\n".join(calls), " " * 8),
    )
    return _BRANCH.format(
        positional=positional,
        has_keywords=f"len(kwargs) == {len(keywords)}" if keywords else "not kwargs",
        binding="; ".join(binding),
        hit=textwrap.indent(hit, " " * 8),
    )


def _call(positional: list[str], named: Mapping[str, str], options: list[str]) -> str:
    keywords = [*named, *options, "grid"]
    are_plain = all(name.isascii() and name.isidentifier() and not keyword.iskeyword(name) for name in keywords)
    if not are_plain or len(set(keywords)) < len(keywords):
        return "return dispatcher.inner.run(*args, **options, **kwargs, grid=grid)"
    if len(positional) + 2 * len(keywords) > _MOST_STACK_ITEMS:
        positional = ["*args"]
    values = [f"v{at}" for at in range(len(options))]
    passed = map("{}={}".format, keywords, [*named.values(), *values, "grid"])
    return f"[{', '.join(values)}] = values; return dispatcher.inner.run({', '.join([*positional, *passed])})"


def _define(branches: str, scope: Mapping[str, Any]) -> Callable[..., Any]:
    return _factory(branches, tuple(scope))(*scope.values())


@functools.lru_cache(1024)
def _factory(branches: str, names: tuple[str, ...]) -> Callable[..., Callable[..., Any]]:
    """It makes closures, as Dynamo would look for a launcher's globals in this module."""
    body = textwrap.indent(branches + _ANY_LAUNCH, " " * 8)
    source = f"def factory({', '.join(names)}):\n    def launch(grid, /, *args, **kwargs):\n{body}    return launch"
    exec(compile(source, "<tiletune's launcher>", "exec"), scope := dict[str, Any](__name__=__name__))
    return scope["factory"]  # type: ignore[no-any-return]
