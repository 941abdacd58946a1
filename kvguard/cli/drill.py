import os
from typing import Annotated

import typer

from kvguard.cli.serving import KeyFile

_NOT_PROVEN = (
    "That page proves only the way from here to your pager. It does not prove that any server is guarded, "
    "that workers reach the collector, or that their transfers are verified. See on the collector's page "
    "that every worker is reporting, and that its intact transfers rise."
)


def drill(
    collector: Annotated[
        str, typer.Option(envvar="KVGUARD_COLLECTOR", help="The collector's --events address.")
    ] = "tcp://127.0.0.1:9741",
    key_file: KeyFile = None,
) -> None:
    """Send a finding that is labelled as a drill, to prove the path to the pager. No request is touched."""
    from kvguard.events import Incident, Settings, publisher_for
    from kvguard.events.keys import read_keys
    from kvguard.events.settings import collector_endpoints
    from kvguard.events.sockets import NO_ANSWER_FIX, answers

    keys, name = read_keys(key_file, "agent"), f"drill-{os.urandom(4).hex()}"
    identity = Settings.from_environment().identity.model_copy(update={"role": "drill"})
    labels = {"check": "drill", "kind": "drill", "blame": "none", "action": "continue", "request_id": name}
    nothing = {"seal_ids": [], "num_bad_blocks": 0, "bad_blocks": [], "places": []}
    detail = "this is a drill, and nothing is wrong"
    incident = Incident.model_validate({**labels, **nothing, "detail": detail})
    if not (endpoints := collector_endpoints(collector)):
        raise ValueError("--collector is empty")
    for endpoint in endpoints:
        if not answers(endpoint, keys):
            raise OSError(f"no answer at {endpoint}: {NO_ANSWER_FIX}")
        publisher = publisher_for(endpoint, identity, keys)
        publisher.record("drill", "corrupt", incident=incident)
        publisher.close()
        print(f"Sent {name} to {endpoint}. KVGuardDrill should page you within a minute.")
    print(_NOT_PROVEN)
