import logging
import threading
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from kvguard.cli.serving import set_up_process, stop_on_signals

if TYPE_CHECKING:
    from kvguard.quarantine.pods import Pods

POLL_SECONDS = 5

Label = Annotated[
    str, Option(help="The key of a label by which the Service or the InferencePool selects pods.")
]
Namespace = Annotated[str, Option("--namespace", "-n", help="The workers' namespace.")]
DryRun = Annotated[bool, Option("--dry-run", help="Say what would be done, and change nothing.")]


def quarantine(
    label: Label,
    namespace: Namespace = "default",
    collector: Annotated[
        str, Option(help="The collectors' --http addresses, with commas.")
    ] = "127.0.0.1:9742",
    max_share: Annotated[
        float,
        Option(min=0, max=1, help="The most of a pool that may be out, with its pods that are not ready."),
    ] = 0.25,
    dry_run: DryRun = False,
    once: Annotated[bool, Option("--once", help="Look once, and exit.")] = False,
) -> None:
    """Take the collectors' suspects out of rotation, by changing a label of their pods."""
    set_up_process()
    pods = _pods(namespace, label, dry_run)
    from kvguard.collector.peers import http_addresses
    from kvguard.events.rate import LogThrottle
    from kvguard.quarantine.controller import Quarantine

    if not (addresses := http_addresses(collector)):
        raise ValueError("--collector is empty")
    controller, throttle = Quarantine(addresses, pods, max_share), LogThrottle()
    print(f"{len(pods.with_label())} pods in {namespace} have the label {label}", flush=True)
    if once:
        raise Exit(0 if controller.run_once() else 2)
    stop_on_signals((stopping := threading.Event()).set)
    while not stopping.is_set():
        try:
            controller.run_once()
        except Exception as error:
            throttle.log(logging.ERROR, "Kubernetes refused or did not answer: %r", str(error))
        stopping.wait(POLL_SECONDS)


def release(
    pod: Annotated[list[str], Argument(help="The pods that `kvguard quarantine` took out.")],
    label: Label,
    namespace: Namespace = "default",
    dry_run: DryRun = False,
) -> None:
    """Put quarantined pods back in rotation."""
    pods = _pods(namespace, label, dry_run)
    out = {name: each for name, each in pods.with_label().items() if each.has_record}
    if unknown := [name for name in pod if name not in out]:
        raise ValueError(
            f"{unknown[0]!r} is not quarantined in {namespace}. These are: {', '.join(out) or 'none'}"
        )
    for name in dict.fromkeys(pod):
        pods.release(out[name])
        print(f"{name} {'would be' if dry_run else 'is'} back in rotation")


def _pods(namespace: str, label: str, dry_run: bool) -> "Pods":
    if not find_spec("kubernetes"):
        raise ValueError(
            'this needs the Kubernetes client: install kvguard with its extra, as in ".[quarantine]"'
        )
    if not label.strip() or any(each in label for each in "=!,() "):
        raise ValueError(f"--label takes one label's key, such as llm-d.ai/inference-serving, not {label!r}")
    from kubernetes import config

    from kvguard.quarantine.pods import Pods

    try:
        config.load_incluster_config()
    except config.ConfigException:
        config.load_kube_config()
    return Pods(namespace, label, dry_run)
