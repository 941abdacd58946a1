"""What `kvguard doctor` looks at."""

import os
from collections.abc import Iterator
from typing import Literal, NamedTuple

from kvguard.events import Settings
from kvguard.events.keys import read_keys
from kvguard.events.settings import collector_endpoints
from kvguard.events.sockets import NO_ANSWER_FIX, answers


class Result(NamedTuple):
    subject: str
    state: Literal["ok", "absent", "failed"]  # what is absent need not be wanted
    detail: str


def backends() -> Iterator[Result]:
    import torch

    from kvguard.kernels.dispatch import BACKENDS, asked_isa, backend_name, self_test_failure

    host = torch.device("cpu")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    chosen = {device: backend_name(device) for device in (host, *gpus)}
    for name in BACKENDS:
        devices = [host] if name != "triton" or chosen[host] == "triton" else gpus
        if not devices:
            yield Result("backend triton", "absent", f"torch {torch.__version__} sees no GPU")
        for device in devices:
            if failure := self_test_failure(name, device, asked_isa()):
                yield Result(f"backend {name}", "failed", failure)
                continue
            detail = f"passed its self-test on {device}"
            if name == "cpu":
                from kvguard.kernels.cpu import chosen_isa

                detail += f" with {chosen_isa(asked_isa())}"
            yield Result(
                f"backend {name}", "ok", detail + ", and is the one used there" * (chosen[device] == name)
            )


def nixl() -> Iterator[Result]:
    os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
    try:
        from kvguard.transport.agent import plugins
    except ImportError as error:
        yield Result("NIXL", "failed", f"{error}: pip install nixl")
        return
    found = plugins()
    way_out = "" if "UCX" in found else ", but not UCX: reinstall nixl, or set NIXL_PLUGIN_DIR"
    yield Result("NIXL", "failed" if way_out else "ok", f"plugins {', '.join(found)}{way_out}")


def collector() -> Iterator[Result]:
    if not (settings := Settings.from_environment()).collector:
        yield Result(
            "collector", "absent", "agents publish nothing until KVGUARD_COLLECTOR=tcp://HOST:PORT is set"
        )
        return
    for endpoint in collector_endpoints(settings.collector):
        if answers(endpoint, read_keys(settings.key_file, "agent")):
            yield Result("collector", "ok", f"answers at {endpoint}")
        else:
            yield Result("collector", "failed", f"no answer at {endpoint}: {NO_ANSWER_FIX}")


def examine() -> Iterator[Result]:
    for subject, results in (("backends", backends()), ("NIXL", nixl()), ("collector", collector())):
        try:
            yield from results
        except Exception as error:
            yield Result(subject, "failed", str(error))
