"""Lists every KVGUARD_* variable, and reports those that are misspelt. Unguarded servers import this too."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from functools import cache

# docs/reference.md is generated from these, by `make docs`.
OF_A_SERVER = {
    "ATTACH": "`true` guards a server of vLLM or SGLang, with no change to its arguments.",
    "REQUIRED": "`true` stops a server that cannot be guarded. Otherwise it starts, and raises an alert.",
    "ENABLED": "`false` turns all checks off.",
    "SHARE": "The share of requests that are checked, from 0 to 1.",
    "CONTROL_FILE": "A file that changes the policy, the share or `enabled` while the server runs.",
    "WEIGHTS": "Any name for the version of the weights, in the place of their fingerprint. Where both "
    "sides of a transfer give one, they must agree.",
    "SEAL_TIMEOUT": "The seconds for which a prefill response waits for a GPU's seals. They must exceed the "
    "longest step. A later seal is not sent, and its transfer is `sender_unverified`.",
    "CHECK_TIMEOUT": "The seconds for which a request, its source or its step waits for a check. After "
    "that the check is unverified.",
    "SWEEP_BYTES_PER_SECOND": "The most that each rank reads of idle cached blocks. By default it reads the "
    "pool in five minutes, or 64 MiB a second if that is more. 0 turns the sweep off, "
    "and the scan of running states.",
    "STORE_DIGEST_DIR": "A folder that servers on several hosts share, so that each can check what the "
    "others have put in a store.",
    "AUDIT": "`false` turns the audit off.",
    "AUDIT_SHARE": "The share of requests that an audit may look at.",
    "AUDIT_BUDGET": "The share of a worker's tokens that audits of blocks may compute again.",
    "TOKEN_FLAGS": "`true` flags the layer and token at which the forward pass first has NaN or Inf.",
    "LOGITS_GUARD": "`false` samples from logits without checking them.",
    "FLAGGED_NORM": "`true` replaces RMSNorm with a kernel that sets the token flags as it works. In "
    "SGLang it gives plain token flags.",
    "SEAL_PORT_OFFSET": "What vLLM adds to its connector's port, for its seals. Both sides need the same.",
    "SIDECAR": "`true`, or the path of its socket, leaves all reading of the cache to a sidecar.",
}
OF_EVERY_AGENT = {
    "POLICY": "What happens to a corrupt request: `observe`, `recompute` or `fail`. The default is "
    "`recompute` in a server, and `observe` in the Python API.",
    "ON_UNVERIFIED": "What happens to one that could not be checked: `continue`, `recompute` or `fail`.",
    "COLLECTOR": "Where events go: `HOST`, `HOST:PORT`, `tcp://HOST:PORT` or `ipc://PATH`, or several with "
    "commas. Unset, nothing is published.",
    "KEY_FILE": "The `agent.key` from `kvguard keys` or the chart. It secures events, and signs seals.",
    "HEARTBEAT_SECONDS": "How often an agent sends its totals, from 1 to 4. A first finding is sent at once.",
    "EVIDENCE_DIR": "A folder in which the blocks of each finding are saved.",
    "EVIDENCE_MAX_BYTES": "The most that this folder may hold.",
    "WORKER": "A label of metrics. The default is the host name.",
    "ROLE": "A label of metrics. A server's default is `prefill`, `decode` or `both`.",
    "MODEL_NAME": "A label of metrics. A server's default is its served name.",
    "TP_RANK": "A label of metrics, which a server sets itself.",
    "PP_RANK": "A label of metrics, which a server sets itself.",
    "DP_RANK": "A label of metrics, which a server sets itself.",
    "NODE": "The machine's name, so that it can be named as a suspect.",
    "RELEASE": "What the worker runs, so that it can be named as a suspect. The default is the engine's.",
    "BACKEND": "Forces `reference`, `cpu` or `triton`. In host memory, `triton` needs `TRITON_INTERPRET=1`.",
    "CPU_ISA": "Forces `avx512`, `avx2`, `neon` or `portable`.",
    "NIXL_BACKEND": "The NIXL plugin for a sidecar's reads, UCX by default. Set it on its workers too.",
}
OF_A_CLIENT = {
    "API_KEY": "The key of the server at a URL. The default is `OPENAI_API_KEY`.",
    "DRILL_SECRET": "The `drill_secret` of the servers' control file, for `kvguard drill URL`.",
}
NAMES = [f"KVGUARD_{name}" for name in (*OF_A_SERVER, *OF_EVERY_AGENT, *OF_A_CLIENT)]

# pydantic-settings reads the others in any letter case.
_UPPER_CASE_ONLY = "ATTACH", "REQUIRED", "BACKEND", "CPU_ISA", "NIXL_BACKEND", *OF_A_CLIENT
# Kubernetes gives every pod these, for each Service of its namespace whose name begins with kvguard.
_OF_A_SERVICE = re.compile(r"\w+_(?:SERVICE_HOST|SERVICE_PORT\w*|PORT|PORT_\d+_(?:TCP|UDP|SCTP)\w*)")


class BadSetting(ValueError):
    """A variable asks for something that cannot run here."""


def did_you_mean(name: str, names: Iterable[str]) -> str:
    """Returns the end of an error's message: the nearest right name, or else all of them."""
    nearest = _nearest(name, listed := list(names))
    return f"did you mean {nearest[0]}?" if nearest else f"use one of {', '.join(listed)}"


def _nearest(name: str, names: list[str]) -> list[str]:
    return [each for each in names if len(name) > 3 and name in each] or get_close_matches(name, names)


def misspelt_variables() -> Iterator[str]:
    """Yields a sentence for each variable that looks like one of ours, and has no effect."""
    for name in sorted(os.environ):
        own = (upper := name.upper()).removeprefix("KVGUARD_")
        if name in NAMES or (upper in NAMES and own not in _UPPER_CASE_ONLY):
            continue
        if own != upper and not _OF_A_SERVICE.fullmatch(upper):
            nearest = _nearest(own, [*OF_A_SERVER, *OF_EVERY_AGENT, *OF_A_CLIENT])
            fix = f"did you mean KVGUARD_{nearest[0]}?" if nearest else "kvguard has no such variable"
            yield f"{name!a} is ignored: {fix}"
        elif own == upper and (nearest := get_close_matches(upper, NAMES, 1, 0.9)):
            yield f"{name!a} is ignored: did you mean {nearest[0]}?"


@cache
def warn_of_misspelt_variables() -> None:
    """It does not raise, since a later release's variable must not stop a server that is rolled back."""
    for sentence in misspelt_variables():
        logging.getLogger("kvguard").warning("kvguard: %s", sentence)
