"""Real servers that serve one name, with other weights, another RoPE base or another adapter behind it."""

import os
import re
import shutil

import pytest

from tests.models import adapter, saved, tuned
from tests.vllm.servers import Plan, guarded, http, tokens_of

PROMPT = list(range(3, 80))


@pytest.fixture(scope="module")
def fleet(start_fleet, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    model, (a, b, c) = saved("plain", folder), (adapter(folder / str(seed), seed) for seed in range(3))
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}

    def plan(model, arguments=""):
        """vLLM's handshake compares the model's path. As in a fleet's pods, it is the same on each server."""
        arguments = f"--skip-tokenizer-init --dtype bfloat16 {arguments}"
        variables = ("PWD", os.path.dirname(model)), ("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
        return Plan(guarded("kv_both", "fail"), arguments, "plain", variables)

    with start_fleet(
        prefill=plan(model, f"--enable-lora --lora-modules same={a} other={b} reused={b}"),
        decode=plan(model, f"--enable-lora --lora-modules reused={c} same={a} alias={a}"),
        tuned=plan(other := tuned(model, folder / "tuned/plain")),
        rope=plan(tuned(model, folder / "rope/plain", **rope)),
    ) as fleet:
        fleet.weights, fleet.adapters = (model, other), (a, b, c)
        yield fleet


def send(fleet, decode, there="tiny", here="tiny"):
    return decode.complete(PROMPT, "r", fleet.prefill.prefill(PROMPT, "r", model=there), model=here)


@pytest.mark.parametrize("model", ["tiny", "same"])
def test_the_same_weights_and_adapter_are_ok(fleet, tally, model):
    assert len(tokens_of(send(fleet, fleet.decode, model, model))) == 8
    tally.expect(1, "checks", check="verify", status="ok")


@pytest.mark.parametrize(
    ("there", "here"), [("other", "same"), ("same", "tiny"), ("tiny", "same"), ("reused", "reused")]
)
def test_another_adapter_is_caught_even_under_the_same_name(fleet, tally, there, here):
    """The first request may be only doubted, and so be computed again under any policy."""
    assert [send(fleet, fleet.decode, there, here).status_code for _ in range(2)][-1] == 500
    tally.expect(2, "findings", check="verify", blame="config")
    assert {each["differs"] for each in tally.incidents()} == {"lora"}


def test_one_adapter_under_two_names_is_no_alarm(fleet, tally):
    assert [send(fleet, fleet.decode, "same", "alias").status_code for _ in range(2)] == [200, 200]
    tally.expect(1, "checks", check="verify", status="ok")
    tally.none("findings")


def test_an_adapter_counts_as_it_was_last_loaded(fleet, tally):
    def load(server):
        body = {"lora_name": "updated", "lora_path": path, "load_inplace": True}
        http.post(f"{server.url}/v1/load_lora_adapter", json=body).raise_for_status()
        return send(fleet, fleet.decode, "updated", "updated").status_code

    path = shutil.copytree(fleet.adapters[0], f"{fleet.adapters[0]}-updated")
    assert [load(fleet.prefill), load(fleet.decode)] == [404, 200]
    shutil.copytree(fleet.adapters[2], path, dirs_exist_ok=True)
    assert [load(fleet.prefill), load(fleet.decode)] == [200, 200]
    assert tally.incident(check="verify")["differs"] == "lora"


def test_another_rope_base_is_caught_and_named(fleet, tally):
    assert send(fleet, fleet.rope).status_code == 500
    assert "rope_theta" in tally.incident(check="verify", blame="config", differs="attention")["detail"]


def test_other_weights_are_caught_until_they_are_updated_to_the_same(fleet, tally):
    assert re.search(r"fingerprinted the weights in [\d.]+ s: checkpoint", fleet.tuned.log.read_text())
    statuses = [send(fleet, fleet.tuned).status_code]
    for weights in fleet.weights:
        fleet.tuned.empty_prefix_cache()
        update = {"method": "reload_weights", "kwargs": {"weights_path": weights}}
        http.post(f"{fleet.tuned.url}/collective_rpc", json=update).raise_for_status()
        statuses.append(send(fleet, fleet.tuned).status_code)
    assert statuses == [200, 200, 500]  # at first the difference is only doubted, and so computed again
    tally.expect(2, "findings", check="verify", blame="config")
    assert {each["differs"] for each in tally.incidents()} == {"weights"}
