"""Finds every subclass of a class in the installed vLLM's source, whether or not it imports here."""

import re
import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import vllm
from vllm.platforms import current_platform

# Modules for GPUs import `vllm._C`. That aborts on a CPU that has loaded another build of those ops.
current_platform.import_kernels()
sys.modules.setdefault("vllm._C", None)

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
def _classes():
    root, found = Path(vllm.__file__).parent, []
    for path in sorted(root.rglob("*.py")):
        module = ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
        for name, bases in _CLASS.findall(path.read_text()):
            found.append(
                Found(module, name, tuple(re.findall(r"(\w+)(?:\[.*?\])?\s*(?:,|$)", bases.strip())))
            )
    return found


def subclasses(base):
    names, count = {base}, 0
    while count < (count := len(names)):
        names |= {each.name for each in _classes() if names.intersection(each.bases)}
    return [each for each in _classes() if names.intersection(each.bases)]


def lineage(found):
    """Returns its name and then its ancestors', the nearest first."""
    parents = (each for each in _classes() if each.name in found.bases and each.name != found.name)
    return [found.name, *found.bases, *(name for each in parents for name in lineage(each))]
