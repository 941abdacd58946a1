"""Real servers with nothing but KVGUARD_ATTACH. A client gets the right text or an error, never garbage."""

import random
from functools import partial

import pytest

from tests.models import BAD_IN_LOGITS
from tests.servers import get, samples
from tests.sglang.servers import API_KEY, Pair, Plan, failed_by_kvguard, new_prompt, together, tokens_of
from tests.sglang.traffic import mixed_requests, texts
from tests.tally import Tally

LONG = "--page-size 16 --context-length 4096 --max-total-tokens 16384"
KEYED = f"--page-size 16 --api-key {API_KEY}"
GRAMMAR = {"regex": "(Lisbon|Osaka|Quito){3}(day|ferry){3}", "ignore_eos": False, "max_new_tokens": 40}


@pytest.fixture(scope="module")
def fleet(start_fleet):
    with start_fleet(
        stock=Plan(policy=None, arguments=LONG),
        one=Plan(policy="", arguments=LONG),
        stages=Plan(policy="", arguments=f"{LONG} --pp-size 2 --chunked-prefill-size 64"),
        prefill=Plan("prefill", "", KEYED),
        decode=Plan("decode", "", KEYED),
    ) as started:
        started.pair = Pair(started.prefill, started.decode)
        yield started


def right(fleet, prompt, **options):
    return tokens_of(fleet.stock.generate(prompt, **options))


def is_right_beside_a_neighbour(fleet, server, prompt, name=None):
    other = new_prompt()
    answers = together([partial(server.generate, prompt, name), partial(server.generate, other)])
    return list(map(tokens_of, answers)) == [right(fleet, prompt), right(fleet, other)]


@pytest.mark.parametrize("fault", ["transit:nan:all", "transit:9:all", "source:nan:all"])
def test_a_bad_transfer_between_servers_with_an_api_key(fleet, tally, fault):
    assert is_right_beside_a_neighbour(fleet, fleet.pair, new_prompt(), fault)
    assert tally.incident(check="verify")["action"] == "recompute"


@pytest.mark.parametrize(
    ("name", "length", "fault"), [("one", 3000, "cached-late"), ("stages", 300, "cached")]
)
def test_changed_pages_in_a_long_prefix(fleet, tally, name, length, fault):
    server, prompt = getattr(fleet, name), new_prompt(length)
    right_text = tokens_of(server.generate(prompt))
    assert tokens_of(server.generate(prompt)) == right_text
    server.order(f"{fault}:9:all", prompt)
    assert [tokens_of(server.generate(prompt)) for _ in range(2)] == [right_text] * 2
    tally.expect_at_least(1, "findings", kind="late_write")


@pytest.mark.parametrize("name", ["one", "stages"])
@pytest.mark.parametrize(
    ("length", "fault"),
    [(70, "source"), (44, "source"), (70, "latest")],
    ids=["full", "partial", "generated"],
)
def test_nan_in_a_requests_own_kv(fleet, tally, name, length, fault):
    assert is_right_beside_a_neighbour(
        fleet, getattr(fleet, name), new_prompt(length), f"{fault}:nan:all:{length}"
    )
    assert tally.incident(check="logits")["action"] == "recompute"
    tally.none("findings", kind="stale_block")


@pytest.mark.parametrize("name", ["one", "pair"])
def test_a_request_with_a_grammar_takes_no_token_from_nan(fleet, tally, name):
    answer = getattr(fleet, name).generate(prompt := new_prompt(), "latest:nan:all:grammar", **GRAMMAR)
    assert tokens_of(answer) == right(fleet, prompt, **GRAMMAR)
    assert tally.incident(check="logits")["action"] == "recompute"


@pytest.mark.parametrize("name", ["one", "stages"])
def test_nan_that_returns_fails_the_request(fleet, tally, name):
    assert failed_by_kvguard(getattr(fleet, name).generate(new_prompt(), "latest-always:nan:all"))
    tally.expect(2, "findings", check="logits")
    assert {each["action"] for each in tally.incidents(check="logits")} == {"recompute", "fail"}


def is_right_with_a_bug(fleet, server, bug):
    first = new_prompt(34)
    first[2] = 500  # `engine_bugs.MARK`
    prompts = [first, new_prompt(34) if bug == "other_pages" else [first[0], first[1] + 1, *first[2:]]]
    server.order(f"bug:{bug}:all")
    try:
        answers = [tokens_of(server.generate(prompt)) for prompt in prompts * 2]
    finally:
        server.order("bug:none:all")
        server.flush()
    return answers == [right(fleet, prompt) for prompt in prompts * 2]


@pytest.mark.parametrize("name", ["one", "stages"])
@pytest.mark.parametrize("bug", ["keys_collide", "inserts_collide", "other_pages"])
def test_a_planted_bug_gives_wrong_text_only_without_kvguard(fleet, tally, bug, name):
    assert not is_right_with_a_bug(fleet, fleet.stock, bug)
    assert is_right_with_a_bug(fleet, getattr(fleet, name), bug)
    tally.expect_at_least(1, "findings")
    found = {(each["kind"], each["blame"], each["action"]) for each in tally.incidents()}
    assert found == {("other_tokens", "engine", "recompute")}


@pytest.mark.parametrize("describes", [pytest.param("nothing", marks=pytest.mark.long), "with pages"])
def test_a_pool_that_kvguard_does_not_know_gets_each_check_that_can_run(fleet, start_fleet, describes):
    with start_fleet(one=Plan(policy="", arguments=LONG, variables=[("UNKNOWN_POOL", describes)])) as own:
        tally, requests = Tally(own.collector), mixed_requests(20)
        assert texts(own.one.generate, requests) == texts(fleet.stock.generate, requests)
        tally.none("findings")
        assert is_right_with_a_bug(fleet, own.one, "other_pages")
        assert is_right_beside_a_neighbour(fleet, own.one, new_prompt(), "latest:nan:all")
        if describes == "nothing":
            assert (
                "still runs: the rules of ownership and the checks of the forward" in own.one.log.read_text()
            )
            return
        first = tokens_of(own.one.generate(prompt := new_prompt()))
        own.one.generate(prompt)
        own.one.order("cached:9:all", prompt)
        assert tokens_of(own.one.generate(prompt)) == first
        tally.expect_at_least(1, "unverified", check="kept_digest", reason="not_covered")


def test_a_busy_pipeline_gives_the_unmodified_text_and_no_alarm(fleet, tally):
    requests = mixed_requests(40)
    assert texts(fleet.stages.generate, requests) == texts(fleet.stock.generate, requests)
    tally.none("findings")


def test_a_prefill_worker_with_one_mlp_times_minus_three(fleet, start_fleet):
    with start_fleet(prefill=Plan("prefill", ""), decode=Plan("decode", "")) as own:
        tally, pair = Tally(own.collector), Pair(own.prefill, own.decode)
        own.prefill.order("mlp:-3:all")
        assert all(failed_by_kvguard(pair.generate(new_prompt())) for _ in range(3))
        assert {(each["check"], each["sender"]["worker"]) for each in tally.incidents()} == {
            ("audit", "prefill")
        }
        own.prefill.order("mlp:1:all")
        assert tokens_of(pair.generate(prompt := new_prompt())) == right(fleet, prompt)


@pytest.mark.long
def test_a_pipeline_on_each_side_of_a_transfer(fleet, start_fleet):
    arguments = "--page-size 16 --pp-size 2 --disaggregation-transfer-backend mooncake"
    with start_fleet(prefill=Plan("prefill", "", arguments), decode=Plan("decode", "", arguments)) as own:
        for fault in ("transit:9:all", "transit:nan:all", "source:nan:all", "latest:nan:all"):
            assert is_right_beside_a_neighbour(fleet, Pair(own.prefill, own.decode), new_prompt(), fault)


@pytest.mark.long
@pytest.mark.parametrize("decode_stages", [1, 2])
def test_a_prefill_pipeline_sends_no_request_that_it_rejects(fleet, start_fleet, decode_stages):
    arguments = "--page-size 16 --disaggregation-transfer-backend mooncake --pp-size"
    sizes = {"prefill": 2, "decode": decode_stages}
    plans = {mode: Plan(mode, "", f"{arguments} {size}", "head_norms") for mode, size in sizes.items()}
    with start_fleet(**plans) as own:
        pair, prompt = Pair(own.prefill, own.decode), new_prompt()
        right_text = tokens_of(pair.generate(prompt))
        own.prefill.order("cached:9:all", prompt)
        answer = pair.generate(prompt)
        assert answer.status_code == 500 or tokens_of(answer) == right_text
        assert pair.generate([*new_prompt(), BAD_IN_LOGITS]).status_code == 500
        assert tokens_of(pair.generate(prompt)) == right_text


@pytest.mark.long
def test_a_prompt_that_overflows_the_model_fails_and_names_no_worker(start_fleet):
    with start_fleet(**{mode: Plan(mode, "", kind="head_norms") for mode in Pair._fields}) as own:
        for _ in range(12):
            assert not Pair(own.prefill, own.decode).generate([*new_prompt(), BAD_IN_LOGITS]).is_success
        assert not samples(own.collector.settled(), "kvguard_suspect")


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_healthy_requests_with_other_rounding_on_each_side_raise_no_alarm(start_fleet):
    arguments, source = "--dtype bfloat16 --page-size 16", random.Random(0)
    requests = [
        ([source.randrange(4, 500)] * len(prompt) if number % 10 == 0 else prompt, 3)
        for number, (prompt, _) in enumerate(mixed_requests(500))
    ]
    sides = {
        "prefill": Plan("prefill", "", f"{arguments} --tp-size 2"),
        "decode": Plan("decode", "", arguments),
    }
    with start_fleet(**sides) as own:
        tally = Tally(own.collector)
        texts(Pair(own.prefill, own.decode).generate, requests)
        tally.none("findings")
        tally.expect(500, "checks", check="verify")  # so none was prefilled again
        assert not samples(get(f"{own.collector.http}/metrics"), "kvguard_suspect")
