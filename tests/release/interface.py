"""Describes the public interface as one fact a line, so that an addition only adds lines."""

import asyncio
import importlib
import inspect
import json

import httpx
import typer.main

from tiletune.api.app import create_app
from tiletune.cli.app import app

PACKAGES = [
    "tiletune.client",
    *(
        f"tiletune.kernels.{name}"
        for name in ("attention", "blocksparse", "helpers", "routing", "schedulers", "swiglu")
    ),
]
OTHER_NAMES = [
    ("tiletune.tuner.replay", "replay"),
    ("tiletune.tuner.replay", "Replay"),
    ("tiletune.tuner.search", "STRATEGIES"),
    ("tiletune.tuner.search.base", "Strategy"),
]
# Of these classes' other methods, none is documented.
METHODS = {
    "Client": ["best", "refresh"],
    "Strategy": ["ask", "tell"],
}


def python_names():
    listed = [(package, name) for package in PACKAGES for name in importlib.import_module(package).__all__]
    for module, name in [*listed, *OTHER_NAMES]:
        value, path = getattr(importlib.import_module(module), name), f"{module}.{name}"
        yield path
        if isinstance(value, dict | tuple):
            yield from (f"{path} holds {each}" for each in value)
        elif callable(value):
            yield from _arguments(path, getattr(value, "fn", value))
        for method in METHODS.get(name, ()):
            yield from _arguments(f"{path}.{method}", getattr(value, method))


def commands(command=None, path="tiletune"):
    command = command or typer.main.get_command(app)
    yield path
    yield f"{path} requires {[each.name for each in command.params if each.required]}"
    for position, each in enumerate(each for each in command.params if each.param_type_name == "argument"):
        yield f"{path} argument {position} takes {'many' if each.nargs < 0 else each.nargs}"
    for each in (each for each in command.params if each.param_type_name == "option"):
        takes = "nothing" if each.is_flag else "many" if each.multiple else "a value"
        yield from (f"{path} {flag} takes {takes}" for flag in (*each.opts, *each.secondary_opts))
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def ask(service, method, route, **options):
    async def request():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(service), base_url="http://127.0.0.1") as http:
            return await http.request(method, route, **options)

    return asyncio.run(request())


def routes(store):
    document = ask(create_app(store, {}), "GET", "/openapi.json").json()
    schemas = document["components"]["schemas"]
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield (route := f"{method.upper()} {path}")
            parameters = operation.get("parameters", [])
            yield f"{route} requires {sorted(each['name'] for each in parameters if each.get('required'))}"
            for each in parameters:
                yield from _fields(f"{route} {each['in']} {each['name']}", each["schema"], schemas, is_request=True)
            for content in operation.get("requestBody", {}).get("content", {}).values():
                yield from _fields(f"{route} body", content["schema"], schemas, is_request=True)
            for status, answer in operation["responses"].items():
                for kind, content in answer.get("content", {}).items() if status.startswith("2") else ():
                    yield f"{route} {status} is {kind}"
                    yield from _fields(f"{route} {status}", content.get("schema", {}), schemas, is_request=False)


def _arguments(path, function):
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    yield f"{path} requires {[each.name for each in named if each.default is each.empty]}"
    for position, each in enumerate(parameters):
        if each not in named:
            yield f"{path} takes {each.kind.description} arguments"
            continue
        yield f"{path}({each.name})"
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{path}({each.name}) is at {position}"
        if each.default is None or type(each.default) in (bool, int, float, str):
            yield f"{path}({each.name}) defaults to {each.default!r}"


def _fields(path, schema, schemas, is_request):
    """References are followed, as the names of classes are not part of the interface."""
    if "$ref" in schema:
        schema = schemas[schema["$ref"].rpartition("/")[2]]
    if "type" in schema:
        yield f"{path}: {schema['type']}"
    yield from (f"{path} may be {json.dumps(value)}" for value in schema.get("enum", ()))
    if is_request and "properties" in schema:
        yield f"{path} requires {sorted(schema.get('required', ()))}"
    inner = [(f"{path}.{name}", field) for name, field in schema.get("properties", {}).items()]
    inner += [(path, choice) for choice in schema.get("anyOf", ())]
    inner += [(f"{path}[]", schema[key]) for key in ("items", "additionalProperties") if key in schema]
    for place, each in inner:
        if isinstance(each, dict):
            yield from _fields(place, each, schemas, is_request)
