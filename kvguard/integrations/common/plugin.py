"""Has what an engine's plugin needs first. Unguarded servers import this too, so it imports little."""

import os
from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import Any

from pydantic import TypeAdapter


def is_switched_on(name: str) -> bool:
    try:
        return TypeAdapter(bool).validate_python(os.environ.get(name, "").strip() or False)
    except ValueError:
        raise ValueError(f"{name} must be true or false") from None


def minor_release(version: str) -> str:
    return ".".join(version.split(".")[:2])


def wrap(owner: Any, method: str, wrapper: Callable[..., Any], *first: Any) -> None:
    """Sends a method of a class or of one object through `wrapper`, which takes `first` and the original."""
    original = getattr(owner, method)
    setattr(owner, method, lambda *arguments, **options: wrapper(*first, original, *arguments, **options))


def missing_names(needs: Mapping[str, str]) -> list[str]:
    """Takes the members that are needed of each `module:name`, and returns those that the engine lacks."""
    return [name for path, members in needs.items() for name in _missing(path, members.split())]


def _missing(path: str, members: list[str]) -> list[str]:
    try:
        found = resolve_name(path)
    except (ImportError, AttributeError) as error:
        return [f"{path} ({error})"]
    present = {*dir(found), *getattr(found, "__dataclass_fields__", ())}
    return [f"{path}.{name}" for name in members if name not in present]
