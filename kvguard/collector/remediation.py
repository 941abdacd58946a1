"""Tells an operator what to do about an incident."""

FOR_SUSPECT = {
    "sender": "Take it out of rotation. If its incidents have the blame sender, look at its GPU, and if "
    "transit, at its NIC.",
    "receiver": "Take it out of rotation, and look at its NIC and at its GPU's memory errors.",
    "link": "So far only these two fail together. Look at the switch ports and cables between their nodes, "
    "and move one of the pods meanwhile.",
    "node": "Cordon the node and take its workers out of rotation. Then look at its NICs and PCIe errors.",
    "store": "Look at the store's disks and memory and at how it makes its keys, and then clear it.",
    "version": "Stop the rollout, and go back to the version that the other workers have.",
    "worker": "Take it out of rotation, and compare its GPU, kernels, weights and settings with the others'.",
}
_BY_BLAME = {
    "sender": "The cache was bad before it left the sender, so leave the network alone. If many incidents "
    "have this sender, drain it and look at its GPU. If they follow one prompt across senders, the model "
    "overflows: switch on token_flags to see in which layer.",
    "transit": "The cache was clean when sealed and differs on arrival. If the page names a suspect, begin "
    "there. If it names none although there are many such incidents, suspect the engine's transfer "
    "code, and save evidence on both sides for kvguard diff.",
    "receiver": "The cache arrived intact and was overwritten later. Look in the receiver's log for a "
    "transfer that was aborted or timed out, whose blocks went to this request.",
    "config": "The two sides read the same bytes differently. Compare their model, cache type and KV scales, "
    "and stop routing between them until they agree.",
    "worker": "This worker's own pool or forward pass has bad values. Unless a transfer of the same request "
    "was bad too, drain the worker, and look at its GPU and at the kernels that write this layer.",
    "store": "The store gave back other bytes than it took, or another model's. This worker now passes over "
    "that entry. Look at the store's disks and memory and at how it makes its keys, and then clear it.",
    "router": "A client sent several prompts in one request, and the router gave all of them one transfer. "
    "No worker is at fault. Choose the policy recompute, or have clients send one prompt in a request.",
    "engine": "The engine gave a request blocks that are not its own, so no machine is at fault. Report the "
    "detail to vLLM or SGLang, with the release, the model and the server's arguments.",
    "unknown": "No seal says whether the sender's copy was clean. Guard the sender too, check that the "
    "router passes kv_transfer_params on, and that requests are read before their lease ends.",
}
_BY_KIND = {
    "drill": "Nothing. Somebody ran kvguard drill.",
    "wrong_answer": "A probe's own requests got wrong answers. If the page names this server, take it out of "
    "rotation. Then run kvguard probe on it and on two others, which says what differs.",
    "source_changed": "The sender's blocks were overwritten while on offer. Look in its log for an expired "
    "lease or a preemption at this time.",
    "stale_block": "A request left NaN in a block, where it can poison the next owner even in a masked slot. "
    "Look for that request among this worker's earlier incidents.",
    "known_bad": "This request used a block that an earlier incident of this worker found corrupt, so begin "
    "with that one. Under the policy observe the block goes on giving hits: choose recompute.",
    "state_not_reset": "A request began from the state that an earlier one left in its slot. The fault is "
    "the engine's, mostly with prompts of one token: report it with the model and the version.",
    "fp8_range": "This worker's fp8 cache has lost most of its values to a KV scale that is far off. Check "
    "the checkpoint's k_scale and v_scale, or serve without an fp8 cache.",
    "recompute_mismatch": "The KV is intact, but this worker computes other values from the same tokens. If "
    "the top of this page names a worker, drain that one, and compare its GPU, kernels, weights and settings "
    "with the others'. If it names none, wait for audits between other workers.",
}
_BY_DIFFERENCE = {
    "token_ids": "The seal is of another prompt, so the router or a client mixed up two requests. "
    "Trace this request id through the router.",
    "num_tokens": "The receiver took more tokens as received than the sender computed. Check that the router "
    "sends both sides the same prompt.",
    **dict.fromkeys(
        ("extra_keys", "lora", "cache_salt", "media", "prompt_embeds"),
        "The KV was computed with another adapter, salt or input. Check that the router sends both sides the "
        "same request, and that an adapter's name means the same file on both.",
    ),
    **dict.fromkeys(
        ("weights", "attention"),
        "The two sides serve different models under one name. Stop routing between them, and roll prefill "
        "and decode out together.",
    ),
}
_WRONG_KEY = (
    "A cached or stored block is intact, but was kept for other content. Look at how the prefix cache or the "
    "store makes its keys, and clear it."
)
_NAN_FROM_A_STORE = (
    "No digest says whether the store took these blocks clean. Clear the store. If workers on several "
    "hosts write to it, give them one store_digest_dir."
)
_BY_ACTION = {
    "continue": "The request was not stopped, so its answer may be garbage.",
    "recompute": "The policy had the request computed again.",
    "fail": "The policy ended the request with an error.",
}
_CAN_STOP_A_REQUEST = ("verify", "recheck", "store_load", "ownership", "forward", "logits")
_UNKNOWN = "This kind of incident is from a newer kvguard: upgrade the collector."


def remediation(check: str, kind: str, blame: str, action: str, differs: str | None) -> str:
    step = _BY_DIFFERENCE.get(differs or "") or _BY_KIND.get(kind) or _BY_BLAME.get(blame, _UNKNOWN)
    if (check, kind) == ("kept_digest", "config_mismatch"):
        step = _WRONG_KEY
    elif check == "store_load":
        step = _BY_BLAME["store"] if blame == "store" else _NAN_FROM_A_STORE
    elif blame == "router":
        step = _BY_BLAME[blame]
    outcome = _BY_ACTION.get(action, "") if check in _CAN_STOP_A_REQUEST or action != "continue" else ""
    return f"{outcome} {step}".strip()
