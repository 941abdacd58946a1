"""Takes work that has no effect out of Triton's interpreter, where it is two thirds of the time."""

from dataclasses import replace
from functools import cache


@cache
def speed_up():
    from triton.runtime import interpreter

    # It computes every sum and product a second time for an assertion, which it drops unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It searches Triton's language for things to patch at every call of a helper. Once a launch is enough.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_anew(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_anew
