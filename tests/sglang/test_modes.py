"""Other models and modes, each on a pair of real servers."""

import pytest

from tests.models import save_tokenizer, saved, story, tuned
from tests.sglang.servers import Pair, Plan, failed_by_kvguard, new_prompt, tokens_of
from tests.sglang.traffic import mixed_requests, texts
from tests.tally import Tally

pytestmark = pytest.mark.long

RADIX = "--disaggregation-decode-enable-radix-cache"
STATE = "--max-mamba-cache-size 64 --mamba-radix-cache-strategy no_buffer --disable-overlap-schedule"
# Each has a model, the arguments of both servers, and then those of the prefill and of the decode server.
MODES = {
    "mla": ("mla", "--page-size 16", "", f"--tp-size 2 {RADIX}"),
    "sliding window": ("sliding", "--page-size 16", "--chunked-prefill-size 64", ""),
    "sliding window with pages of one token": ("sliding", "", "", ""),
    "recurrent state": ("short_conv", STATE, "", ""),
    "bf16": ("plain", "--dtype bfloat16", "", ""),
    "pipeline": (
        "plain",
        "--page-size 16 --disaggregation-transfer-backend mooncake",
        "--pp-size 2 --chunked-prefill-size 64",
        "",
    ),
    "data-parallel attention": ("mla", "", "", "--tp-size 2 --attn-dp-size 2"),
}


@pytest.mark.parametrize("name", MODES)
def test_healthy_transfers_are_ok_and_a_fault_is_recomputed(start_fleet, name):
    kind, both, *own = MODES[name]
    plans = {
        side: Plan(side, arguments=f"{both} {each}", kind=kind)
        for side, each in zip(Pair._fields, own, strict=True)
    }
    with start_fleet(**plans) as fleet:
        tally, pair = Tally(fleet.collector), Pair(fleet.prefill, fleet.decode)
        texts(pair.generate, mixed_requests(30))
        tally.none("findings")
        assert tally.count("checks", check="verify", status="ok") >= 25
        assert tally.count("unverified", check="verify") == tally.count(
            "unverified", check="verify", reason="empty"
        )
        assert tally.count("checks", check="kept_digest", worker="prefill")
        struck = tokens_of(
            pair.generate(prompt := new_prompt(), f"{'state' if kind == 'short_conv' else 'transit'}:nan:all")
        )
        for server in pair:
            server.flush()
        assert struck == tokens_of(pair.generate(prompt))
        tally.expect_at_least(1, "findings", check="verify", blame="transit")


def test_intact_kv_of_other_weights_is_blamed_on_the_configuration(start_fleet, tmp_path):
    save_tokenizer(other := tuned(saved("plain", tmp_path), tmp_path / "tuned"), map(story, range(7)))
    with start_fleet(prefill=Plan("prefill", kind=other), decode=Plan("decode", "fail")) as fleet:
        tally = Tally(fleet.collector)
        assert failed_by_kvguard(Pair(fleet.prefill, fleet.decode).generate(new_prompt()))
        assert {each["blame"] for each in tally.incidents()} == {"config"}
