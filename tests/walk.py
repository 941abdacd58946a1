"""Finds every subclass of a class in an installed engine's source, whether or not it imports here."""

import re
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

_CLASS = re.compile(r"^class (\w+)(?:\[.*?\])?\(([^)]*)\):", re.MULTILINE)


class Found(NamedTuple):
    module: str
    name: str
    bases: tuple[str, ...]

    def imported(self):
        """Returns None if its module needs a GPU's libraries."""
        try:
            return getattr(import_module(self.module), self.name)
        except Exception:
            return None


@cache
def _classes(package):
    root, found = Path(import_module(package).__file__).parent, []
    for path in sorted(root.rglob("*.py")):
        module = ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
        for name, bases in _CLASS.findall(path.read_text()):
            found.append(
                Found(module, name, tuple(re.findall(r"(\w+)(?:\[.*?\])?\s*(?:,|$)", bases.strip())))
            )
    return found


def subclasses(package, base):
    names, count = {base}, 0
    while count < (count := len(names)):
        names |= {each.name for each in _classes(package) if names.intersection(each.bases)}
    return [each for each in _classes(package) if names.intersection(each.bases)]


def lineage(found):
    """Returns its name and then its ancestors', the nearest first."""
    parents = (
        each
        for each in _classes(found.module.partition(".")[0])
        if each.name in found.bases and each.name != found.name
    )
    return [found.name, *found.bases, *(name for each in parents for name in lineage(each))]
