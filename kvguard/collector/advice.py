"""Says what to do about each alert. The page shows it. `make docs` puts it in the runbook and the rules."""

from collections.abc import Mapping
from typing import Any

from kvguard.events.messages import ZEROED


class Step:
    """It holds where each of the named facts has one of the given words."""

    def __init__(self, text: str, **facts: str) -> None:
        self.text = text
        self.facts = {name: words.split() for name, words in facts.items()}

    def fits(self, facts: Mapping[str, Any]) -> bool:
        return all(facts.get(name) in words for name, words in self.facts.items())


_TRANSIT = Step(
    "Begin with the suspect. With many findings and no suspect, go back to the last release of the engine "
    "or of NIXL.",
    blame="transit",
)
_CLEAR_STORE = "Look at the store's disks and memory, and at how it makes its keys. Then clear it."
_TAKE_OUT = "Take it out of rotation."

# An alert's first step that fits is the one to take.
STEPS: dict[str, list[Step]] = {
    "KVGuardNaNInTransfer": [
        Step(
            "If only one sender has these, drain it and look at its GPU. If all have them, the model "
            "overflows on some prompts: `KVGUARD_TOKEN_FLAGS=true` finds the layer.",
            blame="sender",
        ),
        _TRANSIT,
        Step(_CLEAR_STORE, blame="store"),
        Step(
            "Clear the store. Guard all its writers, and give them one folder of digests.", check="store_load"
        ),
        Step("Guard the sender too, and have the router pass `kv_transfer_params` on."),
    ],
    "KVGuardDigestMismatch": [
        Step("Begin with this worker's earlier incident, which found the block.", kind="known_bad"),
        _TRANSIT,
        Step("Look in the sender's log for an expired lease or a preemption.", blame="sender"),
        Step(_CLEAR_STORE, blame="store"),
        Step(
            "The blocks were read after their lease. Find out why requests reach decode late.",
            blame="unknown",
        ),
        Step("Look in the receiver's log for an aborted transfer into the same blocks.", check="recheck"),
        Step("A cached block changed in this worker. If that recurs, drain it and test its GPU's memory."),
    ],
    "KVGuardConfigMismatch": [
        Step(_CLEAR_STORE, blame="store"),
        Step(
            "Check the model's `k_scale` and `v_scale`, or serve without an fp8 cache.",
            check="pool seal",
        ),
        Step("The KV scales changed while the block was cached. Restart the worker.", check="kept_digest"),
        Step(
            "Trace the request id through the router, which must send both sides the same request and drop "
            "a client's `kv_transfer_params`.",
            differs="token_ids num_tokens extra_keys lora cache_salt media prompt_embeds",
        ),
        Step("Stop routing between the two workers, and roll prefill and decode out together."),
    ],
    "KVGuardRecomputeMismatch": [
        Step("It disagrees with itself, so drain it and test its GPU.", blame="worker"),
        Step(
            "It takes a third worker to show which of two is wrong, so wait for a suspect. If all pairs "
            "disagree, compare the engine's release and kernels between prefill and decode."
        ),
    ],
    "KVGuardSharedTransfer": [
        Step("Keep the policy `recompute`, or have clients send one prompt in each request.")
    ],
    "KVGuardEngineBug": [
        Step(
            "Report the incident to vLLM or SGLang, with the release, the model and the arguments. If a "
            "rollout brought it, go back. Otherwise turn prefix caching off."
        )
    ],
    "KVGuardNaNInEngine": [
        Step("Look at the request's grammar, which probably allows no token.", kind="all_masked"),
        Step("Report it to the engine, with the model and the release.", kind="state_not_reset"),
        Step(
            "Unless the request had a bad transfer too, send its prompt to another worker. If that succeeds, "
            "drain this one. If not, the model or a kernel is at fault."
        ),
    ],
    "KVGuardPoisonedNullBlock": [
        Step("If it recurs, a kernel writes the KV of padding: report that to the engine.", zeroed="yes"),
        Step("Restart the worker, with a policy other than `observe`."),
    ],
    "KVGuardDirtyBlocks": [
        Step(
            "The values are gone. An earlier incident of this worker may show their origin.",
            zeroed="yes",
        ),
        Step("The values can poison the block's next request. The policy `recompute` zeroes them."),
    ],
    "KVGuardProbeFailed": [
        Step(
            "Run `kvguard probe` on this server and on two others. If only this one is wrong, drain it. If "
            "all are, go back to the engine's last release."
        )
    ],
    "KVGuardDrill": [Step("Nothing.")],
    "KVGuardBadSender": [
        Step(f"{_TAKE_OUT} For the blame `sender` look at its GPU, and for `transit` at its NIC.")
    ],
    "KVGuardBadReceiver": [Step(f"{_TAKE_OUT} Look at its NIC, and at its GPU's memory errors.")],
    "KVGuardBadLink": [Step("Move one of the two pods. Look at the ports and cables between their nodes.")],
    "KVGuardBadNode": [Step("Cordon the node and drain its workers. Look at its NICs and PCIe errors.")],
    "KVGuardBadStore": [Step(_CLEAR_STORE)],
    "KVGuardBadVersion": [Step("Stop the rollout, and go back to the release of the other workers.")],
    "KVGuardWorkerComputesWrongly": [
        Step(
            f"{_TAKE_OUT} Compare its image, weights and GPU with a healthy worker's. Empty the prefix "
            "caches and the stores that it has filled."
        )
    ],
    "KVGuardTransfersUnverified": [
        Step(
            "For `no_seal`, guard the senders, and check the router and the side channel's port. For "
            "`over_budget`, give the sidecars more cores."
        )
    ],
    "KVGuardChecksUnverified": [
        Step(
            "For `other_writer` or `not_kept`, give a store's writers one folder of digests. For "
            "`over_budget`, "
            "give the sidecar more cores. For `overloaded` or `timeout`, lower `share`."
        )
    ],
    "KVGuardInternalErrors": [
        Step(
            "Report the traceback, with the output of `kvguard doctor`. For `device_timeout`, "
            "look for a hung GPU."
        )
    ],
    "KVGuardCacheNotCovered": [Step("If the model's cache cannot be covered, silence this alert for it.")],
    "KVGuardServerUnguarded": [
        Step("Fix the cause and restart. `KVGUARD_REQUIRED=true` keeps such a server from starting.")
    ],
    "KVGuardNoAgents": [
        Step(
            "Set `KVGUARD_ATTACH` and `KVGUARD_COLLECTOR`. Check the port, the key, and for "
            "`hostNetwork` the "
            "chart's `networkPolicy.nodeNetworks`."
        )
    ],
    "KVGuardServerNotReporting": [Step("Guard the pod, or set `KVGUARD_WORKER` to its name.")],
    "KVGuardNothingVerified": [Step("Guard both sides, and give them the same model name.")],
    "KVGuardLowCoverage": [Step("If the model's cache cannot be covered, silence this alert for it.")],
    "KVGuardChecksOff": [Step("Turn the checks on again in the control file.")],
    "KVGuardPeerUnreachable": [Step("Check the peer's address, and that its port 9742 can be reached.")],
    "KVGuardControlFileRefused": [
        Step("Correct or restore the file. Servers read it again within a second.")
    ],
    "KVGuardAgentSilent": [
        Step("If `kvguard doctor` in the pod reaches the collector, a rank hangs: restart the pod.")
    ],
    "KVGuardCollectorAbsent": [
        Step("Start it again, or check the ServiceMonitor and the NetworkPolicy. Then look at its page.")
    ],
    "KVGuardEventsDropped": [
        Step("Deal with the findings. If they were no storm, the collector was out of reach.")
    ],
    "KVGuardMessagesRefused": [
        Step("Upgrade the collectors before the workers.", reason="newer_schema"),
        Step("Give both sides keys from the same run of `kvguard keys`.", reason="bad_handshake"),
        Step("Free some of the collector's disk.", reason="not_stored"),
        Step("Find the sender of the message that the collector's log names."),
    ],
    "KVGuardSelfTestFailed": [
        Step("If only one worker fails, drain it. If all do, go back to the last torch, Triton and driver.")
    ],
}

# Which alert a finding raises. The first that fits holds.
_ALERTS = [
    Step("KVGuardDrill", check="drill"),
    Step("KVGuardProbeFailed", check="probe"),
    Step("KVGuardNaNInTransfer", check="seal verify source_recheck store_load", kind="non_finite"),
    Step("KVGuardNaNInEngine", kind="non_finite all_masked bad_token_id latched_state state_not_reset"),
    Step("KVGuardDigestMismatch", kind="digest_mismatch source_changed late_write bad_reload known_bad"),
    Step("KVGuardConfigMismatch", kind="config_mismatch fp8_range"),
    Step("KVGuardRecomputeMismatch", kind="recompute_mismatch"),
    Step("KVGuardSharedTransfer", kind="shared_transfer"),
    Step("KVGuardEngineBug", kind="unwritten_block other_tokens missing_block block_in_use"),
    Step("KVGuardPoisonedNullBlock", kind="poisoned_null_block"),
    Step("KVGuardDirtyBlocks", kind="stale_block dirty_tail warmup_residue"),  # the last pages nobody
]
STOP_WRONG_TEXT = (
    "If the policy is `observe`, put `policy: recompute` in the control file to stop such requests."
)
FOR_ALL_WORKERS = (
    "Drain no machine. Undo the latest change to all of them, whether of the engine, the model, the router "
    "or the network."
)
FOR_SILENCE = "See whether the silent workers were scaled down. If they still serve, nothing may check them."
FOR_A_CRASH = "Read its log for the exception, and restart or replace it."


def alert_of(incident: Mapping[str, Any]) -> str | None:
    return next((each.text for each in _ALERTS if each.fits(incident)), None)


def for_incident(incident: Mapping[str, Any]) -> str:
    facts = {**incident, "zeroed": "yes" if incident["detail"].endswith(ZEROED) else "no"}
    if "first_blame" in incident:
        facts["kind"] = "source_changed"
    if not (alert := alert_of(facts)):
        return "This kind of incident is from a newer kvguard: upgrade the collector."
    return next(step.text for step in STEPS[alert] if step.fits(facts))


def for_suspect(kind: str) -> str:
    return STEPS["KVGuardWorkerComputesWrongly" if kind == "worker" else f"KVGuardBad{kind.title()}"][0].text
