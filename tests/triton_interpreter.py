"""Takes work that has no effect out of Triton's interpreter, where it is two thirds of the time."""

import inspect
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
    _remember_builtins(interpreter)
    _remember_types(interpreter)


def _remember_builtins(interpreter):
    core = interpreter.tl.core

    @cache
    def names_in(package):
        return [name for name, _ in inspect.getmembers(package, core.is_builtin)]

    def patch_builtins(package, builder, scope):
        for name in names_in(package):
            if core.is_builtin(member := getattr(package, name)):
                interpreter._patch_attr(package, name, member, builder, scope)

    interpreter._patch_builtin = patch_builtins


def _remember_types(interpreter):
    """Every operation derives the same few types and shapes again. None of them is ever changed."""
    core = interpreter.tl.core

    def remember(kind, key_of):
        stock, known = kind.__init__, {}

        def copy_fields(own, *arguments):
            if (key := key_of(*arguments)) not in known:
                stock(own, *arguments)
                known[key] = vars(own).copy()
            vars(own).update(known[key])

        return copy_fields

    def block_key(element, shape):
        return element.name, *[getattr(size, "value", size) for size in shape]

    core.block_type.__init__ = remember(core.block_type, block_key)
    copy_type = remember(core.tensor, lambda _, kind: kind.name)

    def new_tensor(own, handle, kind):
        copy_type(own, handle, kind)
        own.handle = handle

    core.tensor.__init__ = new_tensor
    numpy_type = cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda kind: numpy_type(core.uint64 if kind.scalar.is_ptr() else kind.scalar)
