"""Says whether a server would be guarded in this environment, for `kvguard doctor`."""

import os
from collections.abc import Iterator
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import typer
from rich.table import Table

from kvguard.cli.model_coverage import coverage
from kvguard.cli.running_server import Row, diagnose_server
from kvguard.cli.terminal import console, plain
from kvguard.client.server import api_key
from kvguard.events import Settings
from kvguard.events.keys import read_keys
from kvguard.events.settings import collector_endpoints
from kvguard.events.sockets import NO_ANSWER_FIX, answers
from kvguard.integrations.common.hook_table import HookTable
from kvguard.integrations.common.plugin import is_switched_on
from kvguard.model_config import read_config
from kvguard.variables import misspelt_variables

_COLOURS = dict.fromkeys(("ok", "scanned", "yes"), "green") | dict.fromkeys(
    ("failed", "not covered", "no"), "red"
)


class Diagnosis(NamedTuple):
    subject: str
    state: Literal["ok", "absent", "failed", "yes", "no"]  # absent is no failure, since it may not be wanted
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
                detail += ", and is used for caches there"
            yield Diagnosis(f"backend {name}", "ok", detail)


def _test_folder() -> Iterator[Diagnosis]:
    if (source := Path("kvguard/cli")).is_dir() and not source.samefile(Path(__file__).parent):
        detail = "`python -m` would import the kvguard in this folder, which has no build: start elsewhere"
        yield Diagnosis("folder", "failed", detail)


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


def _test_settings() -> Iterator[Diagnosis]:
    from kvguard.integrations.common.controls import IN_THE_FILE, read_controls
    from kvguard.integrations.common.settings import read_variables

    yield from (Diagnosis("settings", "failed", sentence) for sentence in misspelt_variables())
    is_switched_on("KVGUARD_ATTACH")  # raises for a bad value
    settings = read_variables()
    controls = settings.controls
    try:
        if settings.control_file and Path(settings.control_file).exists():
            controls = read_controls(settings.control_file, controls).in_force()
    except (OSError, ValueError) as error:
        raise ValueError(f"the control file {settings.control_file!r} would be refused: {error}") from None
    for name in ("evidence_dir", "store_digest_dir"):
        if (folder := getattr(settings, name)) and not _can_write_in(Path(folder).absolute()):
            yield Diagnosis(
                "settings", "failed", f"KVGUARD_{name.upper()} needs a folder that can be written"
            )
    gap = next(iter(controls.gaps(IN_THE_FILE if settings.control_file else "") + settings.gaps), None)
    yield Diagnosis("settings", "absent" if gap else "ok", gap or str(controls))


def _can_write_in(folder: Path) -> bool:
    nearest = next(each for each in (folder, *folder.parents) if each.exists())
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def _test_collector() -> Iterator[Diagnosis]:
    if not (settings := Settings.from_environment()).collector:
        detail = "findings go only to the log until KVGUARD_COLLECTOR=tcp://HOST:PORT is set"
        yield Diagnosis("collector", "absent", detail)
        return
    for endpoint in collector_endpoints(settings.collector):
        if answers(endpoint, read_keys(settings.key_file, "agent")):
            yield Diagnosis("collector", "ok", f"answers at {endpoint}")
        else:
            yield Diagnosis("collector", "failed", f"no answer at {endpoint}: {NO_ANSWER_FIX}")


def _test_vllm() -> Iterator[Diagnosis]:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    from kvguard.integrations.vllm.hook_table import TABLE

    yield _release(TABLE)
    yield _plugin("vLLM", "vllm.general_plugins", "VLLM_PLUGINS", "VLLM_PLUGINS" in os.environ)


def _test_sglang() -> Iterator[Diagnosis]:
    from kvguard.integrations.sglang.hook_table import TABLE

    yield _release(TABLE)
    is_listed = bool(os.environ.get("SGLANG_PLUGINS", "").strip(", "))
    yield _plugin("SGLang", "sglang.srt.plugins", "SGLANG_PLUGINS", is_listed)


def _release(table: HookTable) -> Diagnosis:
    table.check()
    detail = f"{table.version} has everything that kvguard hooks"
    if not table.is_tested:
        detail += f", but only {', '.join(table.tested)} has been tested"
    return Diagnosis(table.engine, "ok", detail)


def _plugin(engine: str, group: str, variable: str, is_listed: bool) -> Diagnosis:
    """`is_listed` says that the engine loads only the plugins that `variable` names."""
    subject = f"{engine}'s plugin"
    if not entry_points(group=group, name="kvguard"):
        return Diagnosis(subject, "failed", "it is not registered: install kvguard again with pip")
    if is_listed and "kvguard" not in os.environ[variable].replace(" ", "").split(","):
        return Diagnosis(subject, "failed", f"{variable} leaves it out: add kvguard to that list")
    if not is_switched_on("KVGUARD_ATTACH"):
        return Diagnosis(subject, "absent", "it is idle until KVGUARD_ATTACH=true is set")
    return Diagnosis(subject, "ok", "it will attach")


def _diagnose() -> list[Diagnosis]:
    engines = {"vLLM": _test_vllm, "SGLang": _test_sglang}
    tests = {name: test for name, test in engines.items() if find_spec(name.lower())}
    fix = "install kvguard in the environment of vLLM or SGLang, and run this there"
    results = [] if tests else [Diagnosis("engine", "absent", f"neither is installed here: {fix}")]
    tests |= {
        "folder": _test_folder,
        "settings": _test_settings,
        "backends": _test_backends,
        "NIXL": _test_nixl,
        "collector": _test_collector,
    }
    for subject, test in tests.items():
        try:
            for result in test():
                results.append(result)
        except Exception as error:
            if all(each.detail != str(error) for each in results):  # one bad setting fails several tests
                results.append(Diagnosis(subject, "failed", str(error)))
    return [*results, _conclusion(results)]


def _conclusion(results: list[Diagnosis]) -> Diagnosis:
    attached = [each.subject for each in results if each.subject.endswith("plugin") and each.state == "ok"]
    if failed := [each.subject for each in results if each.state == "failed"]:
        return Diagnosis("protected", "no", f"fix what failed: {', '.join(dict.fromkeys(failed))}")
    if not attached or any(each[:2] == ("settings", "absent") for each in results):
        subjects = ("engine", "plugin", "settings")
        why = next(each for each in results if each.state == "absent" and each.subject.endswith(subjects))
        return Diagnosis("protected", "no", f"{why.subject}: {why.detail}")
    engines = " or ".join(each.removesuffix("'s plugin") for each in attached)
    detail = (
        f"a server of {engines} that starts in this environment stops garbage. Its log says what is covered"
    )
    return Diagnosis("protected", "yes", detail)


def doctor(
    url: Annotated[
        str | None, typer.Argument(help="A running server, in the place of this environment.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME_OR_FOLDER", help="Only say what would be covered of this model's cache."),
    ] = None,
) -> None:
    """Say whether a server that starts here, or runs at a URL, stops garbage. Exits with 1 on failure."""
    if url is None:
        results = list[Row](_diagnose() if model is None else coverage(read_config(model)))
    elif model is None:
        results = diagnose_server(url, api_key())
    else:
        raise ValueError("give a URL or --model, and not both")
    table = Table(box=None, show_header=False, pad_edge=False)
    for subject, state, detail in results:
        table.add_row(plain(subject), plain(state, _COLOURS.get(state, "yellow")), plain(detail))
    table.columns[2].overflow = "fold"
    console().print(table)
    failures = ("failed", "not covered", "no") if url else ("failed", "not covered")
    raise typer.Exit(1 if any(state in failures for _, state, _ in results) else 0)
