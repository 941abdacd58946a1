"""Lists everything that a program written against kvguard can name."""

import dataclasses
import inspect
import re
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path
from urllib.error import HTTPError

import torch
from pydantic_settings import BaseSettings
from typer.main import get_command

import kvguard
from kvguard.cli import app
from kvguard.events.metrics import METRICS
from tests.caches import Paged, request
from tests.servers import collector_at, get

MODULES = "kvguard", "kvguard.engine", "kvguard.testing", "kvguard.transport"


def parameters(function):
    """Returns each parameter's name, kind and default. A parameter with no default has None there."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
        if not each.name.startswith("_") and each.name != "self"
    ]


def members(name, kind):
    """Maps each public member that kvguard defines to its parameters, or to None if it is not callable."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("kvguard")]
    names = {each for base in ours for each in (*vars(base), *vars(base).get("__annotations__", ()))}
    found = {
        each: getattr(kind, each, None) for each in sorted(names) if not each.startswith(("_", "model_c"))
    }
    return {
        f"{name}.{each}": parameters(member) if inspect.isroutine(member) else None
        for each, member in found.items()
    }


def returned_objects():
    """Returns what users get from calls without ever naming its class."""
    pool, flags = Paged(request(), [0, 1, 2]).pool, kvguard.TokenFlags(4)
    report = pool.scan([2], digest=True)
    flags.check("x", torch.full((1, 4), torch.nan))
    return {
        "(pool)": pool,
        "(finding)": report.findings[0],
        "(future)": kvguard.Watch(pool).recycled_async([0]),
        "(hits)": flags.collect(1),
        "(hit)": flags.collect(1)[0],
        "(reading)": flags.collect_async(1),
    }


def python_names():
    found = {}
    for module in map(import_module, MODULES):
        for name in module.__all__:
            path, exported = f"{module.__name__}.{name}", getattr(module, name)
            found[path] = parameters(exported)
            if inspect.isclass(exported):
                found |= members(path, exported)
            if dataclasses.is_dataclass(exported):
                found |= {f"{path}.{each.name}": None for each in dataclasses.fields(exported)}
    for name, each in returned_objects().items():
        found |= members(name, type(each))
    return {name: value for name, value in found.items() if "._" not in name}


def flags():
    root = get_command(app)
    return {
        f"{command} {name}".strip(): [repr(each.default), each.required, each.envvar]
        for command, own in {"": root, **root.commands}.items()
        for each in own.params
        for name in (*each.opts, *each.secondary_opts)
    }


def variables():
    """Maps each variable to its default, or to None where the code reads it by name."""
    import_module("kvguard.integrations.vllm.settings")
    source = "".join(path.read_text() for path in Path(kvguard.__file__).parent.rglob("*.py"))
    found = dict.fromkeys(re.findall(r'(?:environ\.get|is_switched_on)\("(KVGUARD_\w+)"', source))
    classes = [each for each in BaseSettings.__subclasses__() if each.__module__.startswith("kvguard")]
    for settings in classes:
        classes += settings.__subclasses__()
        for name, field in settings.model_fields.items():
            found[f"{settings.model_config['env_prefix']}{name.upper()}"] = repr(field.default)
    return found


def routes():
    with collector_at() as collector:
        try:
            get(f"{collector.http}/no-such-route")
        except HTTPError as error:
            return dict.fromkeys(re.findall(r"/\w*", error.read().decode()))


def connectors():
    try:
        import_module("kvguard.integrations.vllm").NoSuchConnector  # noqa: B018
    except AttributeError as error:
        return dict.fromkeys(str(error).partition("it has ")[2].split(", "))


def ops():
    import_module("kvguard.engine")
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("kvguard::")]
    return {name: str(getattr(torch.ops.kvguard, name.partition("::")[2]).default._schema) for name in names}


def metrics():
    return {each.name: [each.type, list(each.labels)] for each in METRICS}


def entry_points():
    return {f"{each.group} {each.name}": each.value for each in distribution("kvguard").entry_points}


SECTIONS = {
    each.__name__: each
    for each in (python_names, flags, variables, routes, connectors, ops, metrics, entry_points)
}
