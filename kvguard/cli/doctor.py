"""Tests what kvguard depends on, for `kvguard doctor`."""

import os
from collections.abc import Iterator
from importlib.metadata import entry_points, version
from importlib.util import find_spec
from typing import Annotated, Literal, NamedTuple

import typer
from rich.table import Table

from kvguard.cli.model_coverage import Coverage, coverage, read_config
from kvguard.cli.terminal import console, plain
from kvguard.events import Settings
from kvguard.events.keys import read_keys
from kvguard.events.settings import collector_endpoints
from kvguard.events.sockets import NO_ANSWER_FIX, answers

_COLOURS = {"ok": "green", "scanned": "green", "failed": "red", "not covered": "red"}


class Diagnosis(NamedTuple):
    subject: str
    state: Literal["ok", "absent", "failed"]  # absent is no failure, since it may not be wanted
    detail: str


def _test_backends() -> Iterator[Diagnosis]:
    import torch

    from kvguard.kernels.dispatch import BACKENDS, asked_isa, backend_name, self_test_failure

    host = torch.device("cpu")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    chosen = {device: backend_name(device) for device in (host, *gpus)}
    for name in BACKENDS:
        devices = [host] if name != "triton" or chosen[host] == "triton" else gpus
        if not devices:
            yield Diagnosis("backend triton", "absent", f"torch {torch.__version__} sees no GPU")
        for device in devices:
            if failure := self_test_failure(name, device, asked_isa(), False):
                yield Diagnosis(f"backend {name}", "failed", failure)
                continue
            detail = f"passed its self-test on {device}"
            if name == "cpu":
                from kvguard.kernels.cpu import chosen_isa

                detail += f" with {chosen_isa(asked_isa())}"
            if chosen[device] == name:
                detail += ", and is the one used there"
            yield Diagnosis(f"backend {name}", "ok", detail)


def _test_nixl() -> Iterator[Diagnosis]:
    os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
    from kvguard.transport.agent import plugins

    try:
        found = plugins()
    except ImportError as error:
        yield Diagnosis(
            "NIXL", "absent", f"{error}: only a sidecar, the demo and `kvguard.transport` need it"
        )
        return
    fix = "" if "UCX" in found else ", but not UCX: reinstall nixl, or set NIXL_PLUGIN_DIR"
    yield Diagnosis("NIXL", "failed" if fix else "ok", f"plugins {', '.join(found)}{fix}")


def _test_collector() -> Iterator[Diagnosis]:
    if not (settings := Settings.from_environment()).collector:
        detail = "agents publish nothing until KVGUARD_COLLECTOR=tcp://HOST:PORT is set"
        yield Diagnosis("collector", "absent", detail)
        return
    for endpoint in collector_endpoints(settings.collector):
        if answers(endpoint, read_keys(settings.key_file, "agent")):
            yield Diagnosis("collector", "ok", f"answers at {endpoint}")
        else:
            yield Diagnosis("collector", "failed", f"no answer at {endpoint}: {NO_ANSWER_FIX}")


def _test_sglang() -> Iterator[Diagnosis]:
    if not find_spec("sglang"):
        return
    from kvguard.integrations.common.plugin import is_switched_on
    from kvguard.integrations.sglang.compat import check_sglang, read_settings

    check_sglang()
    yield Diagnosis("SGLang", "ok", f"{version('sglang')} has everything that kvguard hooks")
    allowed = {name.strip() for name in os.environ.get("SGLANG_PLUGINS", "").split(",")} - {""}
    if not entry_points(group="sglang.srt.plugins", name="kvguard"):
        yield Diagnosis("SGLang's plugin", "failed", "it is not registered: install kvguard again with pip")
    elif allowed and "kvguard" not in allowed:
        yield Diagnosis("SGLang's plugin", "failed", "SGLANG_PLUGINS leaves it out: add kvguard to that list")
    elif not is_switched_on("KVGUARD_ATTACH"):
        yield Diagnosis("SGLang's plugin", "absent", "it is idle until KVGUARD_ATTACH=true is set")
    else:
        yield Diagnosis("SGLang's plugin", "ok", f"it will attach, with {read_settings().controls}")


def _diagnose() -> Iterator[Diagnosis]:
    tests = {"backends": _test_backends(), "NIXL": _test_nixl(), "collector": _test_collector()}
    tests["SGLang's plugin"] = _test_sglang()
    for subject, results in tests.items():
        try:
            yield from results
        except Exception as error:
            yield Diagnosis(subject, "failed", str(error))


def doctor(
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME_OR_FOLDER", help="Only say what would be covered of this model's cache."),
    ] = None,
) -> None:
    """Test the backends, NIXL, the way to the collector, and any SGLang. Exits with 1 on a failure."""
    results = list[Diagnosis | Coverage](_diagnose() if model is None else coverage(read_config(model)))
    table = Table(box=None, show_header=False, pad_edge=False)
    for subject, state, detail in results:
        table.add_row(plain(subject), plain(state, _COLOURS.get(state, "yellow")), plain(detail))
    table.columns[2].overflow = "fold"
    console().print(table)
    raise typer.Exit(1 if any(result.state in ("failed", "not covered") for result in results) else 0)
