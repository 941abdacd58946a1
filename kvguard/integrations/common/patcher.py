"""Puts kvguard's wrappers on an engine's functions, all or none, and keeps their exceptions from it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from inspect import getattr_static
from typing import Any

from kvguard.integrations.common.hook_table import Argument, HookTable, arguments_of, problem
from kvguard.integrations.common.plugin import UnguardedError

# Makes the engine's own call, with all of its arguments. Keywords replace those that the row names.
Original = Callable[..., Any]

_RUNNING, _NOT_CALLED = object(), object()


class Patcher:
    """Every patch of an engine goes through this, and so has a row in the hook table."""

    def __init__(self, table: HookTable, on_error: Callable[[Exception], None]) -> None:
        self._table = table
        self._on_error = on_error
        self._undo: list[Callable[[], None]] = []

    def wrap(self, owner: Any, key: str, wrapper: Callable[..., Any], *first: Any) -> None:
        """Sends the calls of a function of this object, class or module through `wrapper`.

        The wrapper takes `first`, an `Original`, and the values of the row's parameters. If it raises, the
        engine gets the result of its own call.
        """
        self._table.check([key])
        row = self._table.wrapped[key]
        if why := problem(row):
            if self._table.applies(row):
                logging.getLogger("kvguard").warning("kvguard: an optional hook is left out: %s", why)
            return
        if not hasattr(owner, row.name):  # a platform's own class may lack what that platform never calls
            return
        is_class = isinstance(owner, type)
        is_static = is_class and isinstance(getattr_static(owner, row.name), staticmethod | classmethod)
        stock = getattr(owner, row.name)
        hooked = _hooked(stock, partial(wrapper, *first), arguments_of(row, is_class), self._on_error)
        if row.name in vars(owner):
            self._undo.append(partial(setattr, owner, row.name, vars(owner)[row.name]))
        else:
            self._undo.append(partial(delattr, owner, row.name))
        setattr(owner, row.name, staticmethod(hooked) if is_static else hooked)

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Takes the wrappers of its body off again, if that raises."""
        count = len(self._undo)
        try:
            yield
        except BaseException:
            self._unwrap(count)
            raise

    @contextmanager
    def temporarily(self) -> Iterator["Patcher"]:
        """Gives a patcher whose wrappers come off at the end."""
        patcher = Patcher(self._table, self._on_error)
        try:
            yield patcher
        finally:
            patcher.unwrap_all()

    def unwrap_all(self) -> None:
        self._unwrap(0)

    def _unwrap(self, count: int) -> None:
        while len(self._undo) > count:
            self._undo.pop()()


def _hooked(
    stock: Callable[..., Any],
    wrapper: Callable[..., Any],
    wanted: Sequence[Argument],
    on_error: Callable[[Exception], None],
) -> Callable[..., Any]:
    @wraps(stock)
    def hooked(*arguments: Any, **options: Any) -> Any:
        answer = _NOT_CALLED

        def original(**changed: Any) -> Any:
            nonlocal answer
            given, named = _replaced(wanted, arguments, options, changed) if changed else (arguments, options)
            answer = _RUNNING
            answer = stock(*given, **named)
            return answer

        values = []
        for name, position, default in wanted:
            is_positional = position is not None and position < len(arguments)
            values.append(arguments[position] if is_positional else options.get(name, default))  # type: ignore[index]
        try:
            return wrapper(original, *values)
        except Exception as error:
            if answer is _RUNNING or isinstance(error, UnguardedError):  # the first is the engine's own
                raise
            on_error(error)
        return stock(*arguments, **options) if answer is _NOT_CALLED else answer

    return hooked


def _replaced(
    wanted: Sequence[Argument], arguments: Sequence[Any], options: dict[str, Any], changed: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    given, named = list(arguments), options | changed
    for name, position, _ in wanted:
        if name in changed and position is not None and position < len(given):
            given[position] = named.pop(name)
    return given, named
