"""Describes what kvguard needs of an engine, and checks the installed release against that."""

import logging
import re
from collections.abc import Container, Iterable, Mapping
from inspect import Parameter, Signature, isfunction, signature, unwrap
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

_POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
_VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD


class UnhookableError(RuntimeError):
    """The engine's release differs from what the hook table says."""


class Row(NamedTuple):
    """One function or attribute of the engine.

    `parameters` names those that a wrapper reads, or that a call passes: first the leading positional ones,
    and then any others as `name=`. A wrapper has `_` for one that it passes over, and `self` only if it
    stands on the class.
    """

    use: Literal["wraps", "calls", "reads"]
    name: str
    parameters: str = ""
    since: str = ""  # the first and the last release that must have it
    until: str = ""
    required: bool = True  # if not, the server is guarded without it
    owner: str = ""  # `module` or `module:Class`

    @property
    def key(self) -> str:
        return f"{re.split('[.:]', self.owner)[-1]}.{self.name}"

    @property
    def names(self) -> list[str]:
        return [name.rstrip("=") for name in self.parameters.split() if name != "_"]

    @property
    def leading(self) -> list[str]:
        return [name for name in self.parameters.split() if not name.endswith("=")]


def wraps(name: str, parameters: str = "", **when: Any) -> Row:
    return Row("wraps", name, parameters, **when)


def calls(name: str, parameters: str = "", **when: Any) -> Row:
    return Row("calls", name, parameters, **when)


def reads(names: str, **when: Any) -> list[Row]:
    return [Row("reads", name, **when) for name in names.split()]


class Argument(NamedTuple):
    """Says where a wrapper finds one of its values in the engine's call."""

    name: str
    position: int | None
    default: object


class HookTable:
    def __init__(self, engine: str, tested: Iterable[str], *parts: Mapping[str, Iterable[Row]]) -> None:
        self.engine = engine
        self.tested = tuple(tested)
        owners = [owner for part in parts for owner in part.items()]
        self.rows = [row._replace(owner=owner) for owner, rows in owners for row in rows]
        self.wrapped = {row.key: row for row in self.rows if row.use == "wraps"}

    @property
    def version(self) -> str:
        return str(resolve_name(f"{self.engine.lower()}:__version__"))

    @property
    def is_tested(self) -> bool:
        return _release(self.version) in map(_release, self.tested)

    def applies(self, row: Row) -> bool:
        """A build from source may call itself 0.1.dev or dev. It then needs only the unbounded rows."""
        if (release := _release(self.version)) <= [0, 1]:
            return not (row.since or row.until)
        return _release(row.since) <= release <= (_release(row.until) or release)

    def check(self, keys: Container[str] | None = None) -> None:
        """Raises with every required row, of all or of these, that the installed release does not match."""
        rows = [row for row in self.rows if keys is None or row.key in keys]
        problems = [problem(row) for row in rows if row.required and self.applies(row)]
        if any(problems):
            raise UnhookableError(
                f"{self.engine} {self.version} cannot be hooked: "
                f"{'; '.join(dict.fromkeys(filter(None, problems)))}. "
                f"Upgrade kvguard, or use a release that it was tested on: {', '.join(self.tested)}"
            )

    def warn_if_untested(self) -> None:
        if not self.is_tested:
            line = "kvguard was tested on %s %s, not %s. Everything that it hooks is there"
            logging.getLogger("kvguard").warning(line, self.engine, ", ".join(self.tested), self.version)


def problem(row: Row) -> str | None:
    """Says how the installed release differs from this row."""
    try:
        owner = resolve_name(row.owner)
    except Exception as error:  # an import can raise anything
        return f"{row.owner} cannot be imported ({error})"
    if row.use == "reads":
        return None if hasattr(owner, row.name) or _is_used_by(owner, row.name) else f"{row.key} is missing"
    if not callable(function := getattr(owner, row.name, None)):
        return f"{row.key} is missing"
    given = signature(function)
    if _only_forwards(given):
        return None
    if missing := [name for name in row.names if name not in given.parameters]:
        return f"{row.key} has no parameter {', '.join(missing)}"
    return _problem_of_call(row, given) if row.use == "calls" else None


def arguments_of(row: Row, has_self: bool) -> list[Argument]:
    """Goes by the class in the table, since the engine calls each subclass as it would call that."""
    given = signature(getattr(resolve_name(row.owner), row.name))
    order = row.leading if _only_forwards(given) else _positional(given, has_self)
    defaults = {
        each.name: each.default for each in given.parameters.values() if each.default is not each.empty
    }
    return [
        Argument(name, order.index(name) if name in order else None, defaults.get(name)) for name in row.names
    ]


def _problem_of_call(row: Row, given: Signature) -> str | None:
    if _positional(given, has_self=False)[: len(row.leading)] != row.leading:
        return f"{row.key} does not begin with {', '.join(row.leading)}"
    unset = [
        name
        for name, parameter in given.parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in _VARIADIC
        and name not in ("self", *row.names)
    ]
    return f"{row.key} also needs {', '.join(unset)}" if unset else None


def _positional(given: Signature, has_self: bool) -> list[str]:
    names = [name for name, parameter in given.parameters.items() if parameter.kind in _POSITIONAL]
    return [name for name in names if has_self or name != "self"]


def _only_forwards(given: Signature) -> bool:
    """Another plugin's wrapper may hide the parameters. They are then taken to be as the table has them."""
    return tuple(each.kind for name, each in given.parameters.items() if name != "self") == _VARIADIC


def _is_used_by(owner: object, attribute: str) -> bool:
    """A class does not list its objects' attributes, but its methods name them."""
    members = (member for base in getattr(owner, "__mro__", ()) for member in vars(base).values())
    return any(attribute in unwrap(member).__code__.co_names for member in members if isfunction(member))


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
