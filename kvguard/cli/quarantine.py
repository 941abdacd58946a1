import logging
import threading
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from kvguard.cli.serving import set_up_process, stop_on_signals

if TYPE_CHECKING:
    from kvguard.quarantine.pods import Pod, Pods
    from kvguard.quarantine.rotation import Rotation

POLL_SECONDS = 5

Namespace = Annotated[str, Option("--namespace", "-n", help="The workers' namespace.")]
Routers = Annotated[str, Option(help="The addresses of routers that are no pods of it, with commas.")]
DryRun = Annotated[bool, Option("--dry-run", help="Say what would be done, and change nothing.")]


def quarantine(
    namespace: Namespace = "default",
    collector: Annotated[
        str, Option(help="The collectors' --http addresses, with commas.")
    ] = "127.0.0.1:9742",
    max_share: Annotated[
        float,
        Option(min=0, max=1, help="The most of a pool that may be out, with its pods that are not ready."),
    ] = 0.25,
    label: Annotated[str, Option(help="The key of the label to change, where several would do.")] = "",
    router: Routers = "",
    dry_run: DryRun = False,
    once: Annotated[bool, Option("--once", help="Look once, and exit.")] = False,
) -> None:
    """Take the collectors' suspects out of rotation, and confirm that their requests stop."""
    set_up_process()
    pods, _, rotation = _namespace(namespace, router, dry_run)
    from kvguard.collector.peers import http_addresses
    from kvguard.events.rate import LogThrottle
    from kvguard.quarantine.controller import Quarantine

    if not (addresses := http_addresses(collector)):
        raise ValueError("--collector is empty")
    keys = sorted({key for each in rotation.selectors for key in each.labels})
    if label and label not in keys:
        raise ValueError(
            f"nothing in {namespace} selects pods by the label {label!r}: leave --label out, or give one of "
            f"these: {', '.join(keys) or 'none'}"
        )
    controller, throttle = (
        Quarantine(addresses, pods, max_share, label, http_addresses(router)),
        LogThrottle(),
    )
    owners = dict.fromkeys(each.owner for each in rotation.selectors if each.labels)
    print(f"pods in {namespace} are selected by {', '.join(owners) or 'nothing'}", flush=True)
    if once:
        raise Exit(0 if controller.run_once() else 2)
    stop_on_signals((stopping := threading.Event()).set)
    while not stopping.is_set():
        try:
            controller.run_once()
        except Exception as error:
            throttle.log(logging.ERROR, "Kubernetes or a router refused or did not answer: %r", str(error))
        stopping.wait(POLL_SECONDS)


def release(
    pod: Annotated[list[str], Argument(help="The pods that `kvguard quarantine` took out.")],
    namespace: Namespace = "default",
    label: Annotated[str, Option(help="Release only pods that have a label with this key.")] = "",
    router: Routers = "",
    dry_run: DryRun = False,
) -> None:
    """Put quarantined pods back in rotation."""
    _, listed, rotation = _namespace(namespace, router, dry_run)
    out = {name: each for name, each in listed.items() if each.record and (not label or label in each.labels)}
    if unknown := [name for name in pod if name not in out]:
        raise ValueError(
            f"{unknown[0]!r} is not quarantined in {namespace}. These are: {', '.join(out) or 'none'}"
        )
    for name in dict.fromkeys(pod):
        rotation.put_back(out[name])
        print(f"{name} {'would be' if dry_run else 'is'} back in rotation")


def _namespace(name: str, routers: str, dry_run: bool) -> tuple["Pods", dict[str, "Pod"], "Rotation"]:
    if not find_spec("kubernetes"):
        raise ValueError(
            'this needs the Kubernetes client: install kvguard with its extra, as in ".[quarantine]"'
        )
    from kubernetes import client, config

    from kvguard.collector.peers import http_addresses
    from kvguard.quarantine.pods import Pods
    from kvguard.quarantine.rotation import Rotation

    try:
        config.load_incluster_config()
    except config.ConfigException:
        config.load_kube_config()
    try:
        listed = (pods := Pods(name, dry_run)).listed()
        return pods, listed, Rotation(pods, listed, http_addresses(routers))
    except client.ApiException as error:
        raise OSError(
            f"the pods, Services and InferencePools of {name} cannot be listed: {error.reason}"
        ) from None
