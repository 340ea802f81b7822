"""Spares Triton's interpreter work that has no effect. Commands run as processes use it unchanged."""

import dataclasses

from triton.runtime import interpreter


def skip_idle_work():
    _skip_unread_overflow_checks()
    _patch_the_language_once_per_launch()


def _skip_unread_overflow_checks():
    """Each integer operation is repeated in 64 bits for an assertion that is dropped unless `debug` is set."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_the_language_once_per_launch():
    """Each call from one Triton function to another goes through all of `tl` again, to find it patched."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        # What is patched depends on the module's globals, which the interpreter adds to.
        key = id(function.__globals__), len(function.__globals__)
        if key not in patched:
            patched[key] = patch(function)
        return patched[key]

    def launch_afresh(*arguments, **options):
        patched.clear()
        try:
            return launch(*arguments, **options)
        finally:
            patched.clear()

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
