"""Makes the installed engine look to kvguard like a later release, in which a row of the table has changed.

The engine's own code goes on as before, as it would after a change that its authors made everywhere.
"""

import os
import sys
from enum import EnumMeta
from inspect import Parameter, getattr_static, isfunction, signature, unwrap
from pkgutil import resolve_name
from types import FunctionType

_ABSENT = object()


def name_of(row):
    return f"{row.use}:{row.key}"


def rename_as_asked(table):
    """Runs in a server. RENAMED has the names of rows, with spaces."""
    asked = os.environ.get("RENAMED", "").split()
    for row in [row for row in table.rows if name_of(row) in asked]:
        rename(row)


def rename(row, setattr=None):
    """Takes the target's name away from kvguard: from its class, its objects and its methods' code."""
    owner, setattr = resolve_name(row.owner), setattr or _set
    if not isinstance(owner, type):
        setattr(owner, "__class__", type("Module", (type(owner),), {row.name: _Renamed(row.name, _ABSENT)}))
        return
    setattr(owner, row.name, _Renamed(row.name, getattr_static(owner, row.name, _ABSENT)))
    if isinstance(owner, EnumMeta):
        members = {_new(name, row): member for name, member in owner._member_map_.items()}
        setattr(owner, "_member_names_", [_new(name, row) for name in owner._member_names_])
        setattr(owner, "_member_map_", members)
    methods = [each for base in owner.__mro__ for each in vars(base).values() if isfunction(each)]
    for method in map(unwrap, methods):
        if row.name in (code := method.__code__).co_names:
            names = tuple(_new(name, row) for name in code.co_names)
            shown = FunctionType(
                code.replace(co_names=names), {}, None, method.__defaults__, method.__closure__
            )
            shown.__kwdefaults__ = method.__kwdefaults__
            setattr(method, "__wrapped__", shown)


def with_parameters(row, change):
    """Returns a stand-in for the target, whose list of parameters has gone through `change`."""
    given = signature(getattr(resolve_name(row.owner), row.name))

    def target(*arguments, **options):
        return arguments, options

    target.__signature__ = given.replace(parameters=change(list(given.parameters.values())))
    return target


def one_more(parameters):
    """Adds a parameter with no default, as vLLM 0.36 did in the middle of `get_kv_connector`'s."""
    first = int(bool(parameters) and parameters[0].name == "self")
    return [*parameters[:first], Parameter("novel", Parameter.POSITIONAL_OR_KEYWORD), *parameters[first:]]


def _new(name, row):
    return f"{name}_renamed" if name == row.name else name


def _set(owner, name, value):
    (type.__setattr__ if isinstance(owner, type) else setattr)(owner, name, value)


class _Renamed:
    """Stands for a class's attribute, or for that of each of its objects. Only kvguard cannot find it."""

    def __init__(self, name, before):
        self._name, self._before = name, before

    def __get__(self, instance, owner=None):
        if sys._getframe(1).f_globals["__name__"].startswith("kvguard."):
            raise AttributeError(self._name)
        if not hasattr(self._before, "__set__") and self._name in getattr(instance, "__dict__", ()):
            return vars(instance)[self._name]
        if self._before is _ABSENT:
            raise AttributeError(self._name)
        return (
            self._before.__get__(instance, owner) if hasattr(type(self._before), "__get__") else self._before
        )

    def __set__(self, instance, value):
        if hasattr(self._before, "__set__"):
            self._before.__set__(instance, value)
        else:
            vars(instance)[self._name] = value

    def __delete__(self, instance):
        del vars(instance)[self._name]
