"""Real servers with what only a GPU has: the extensible KV cache, and vLLM's own checksum."""

import pytest

from tests.vllm.servers import Plan, attached, connector, route, story, tokens_of
from tests.vllm.test_one_server import NO_SWEEP, with_a_bad_block


@pytest.fixture(scope="module")
def fleet(start_fleet, version):
    if version < "0.34":
        pytest.skip("this vLLM has neither")
    variables = attached(EXTENSIBLE_CACHE="1", **NO_SWEEP)
    # With the default of this policy, vLLM fails a request that its checksum rejects.
    checksum = (
        {"enable_kv_checksum": True, "kv_load_failure_policy": "recompute"} if version >= "0.36" else {}
    )
    with start_fleet(
        alone=Plan(None, variables=variables),
        prefill=Plan(connector("NixlConnector", "kv_producer") | checksum, variables=variables),
        decode=Plan(connector("NixlConnector", "kv_consumer") | checksum, variables=variables),
    ) as fleet:
        fleet.right, fleet.has_checksum = tokens_of(fleet.alone.complete(story(1), "right")), bool(checksum)
        yield fleet


@pytest.mark.parametrize("name", ["alone", "prefill", "decode"])
def test_an_extensible_cache_is_guarded_at_its_final_size(fleet, name):
    log = getattr(fleet, name).log.read_text()
    assert log.index("Extended KV cache to") < log.index("not covered: nothing")


def test_a_bad_block_of_an_extensible_cache_is_computed_again(fleet, tally):
    with_a_bad_block(fleet.alone, "finite", "extensible")
    assert tokens_of(fleet.alone.complete(story(1), "hit", salt="extensible")) == fleet.right
    assert tally.incident()["check"] == "kept_digest"


@pytest.mark.parametrize("name", ["alone", "decode"])
def test_no_check_reads_a_cache_whose_memory_a_weight_update_has_borrowed(fleet, tally, name):
    (server := getattr(fleet, name)).empty_prefix_cache()
    assert server.call("lend_cache_under_a_check") == "True"
    for _ in range(2):
        assert tokens_of(server.complete(story(1), "afterwards", salt="lent")) == fleet.right
    tally.expect(1, "checks", check="kept_digest", status="ok")
    tally.none("findings")


def test_a_healthy_transfer_passes_both_our_check_and_vllms(fleet, tally):
    before, params = fleet.decode.tokens_from("external_kv_transfer"), fleet.prefill.prefill(story(1), "both")
    assert ("kvguard" in params, "kv_checksums" in params) == (True, fleet.has_checksum)
    assert tokens_of(fleet.decode.complete(story(1), "both", params)) == fleet.right
    tally.expect(1, "checks", check="verify", status="ok")
    assert fleet.decode.tokens_from("external_kv_transfer") > before
    assert "KV checksum" not in fleet.decode.log.read_text().partition("startup complete")[2]


@pytest.mark.parametrize(("fault", "blame"), [("finite-on-the-way", "transit"), ("nan-at-source", "sender")])
def test_a_fault_gives_the_right_text_beside_vllms_checksum(fleet, tally, fault, blame):
    before = fleet.decode.log.read_text().count("KV checksum mismatch")
    assert tokens_of(route(fleet.prefill, fleet.decode, story(1), fault)) == fleet.right
    assert tally.incident(check="verify")["blame"] == blame
    theirs = fleet.decode.log.read_text().count("KV checksum mismatch") - before
    assert theirs == fleet.has_checksum
