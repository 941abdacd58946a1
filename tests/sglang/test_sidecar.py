"""Real servers with default settings, and a real sidecar beside each."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest

from tests.servers import eventually
from tests.sglang.servers import Pair, Plan, new_prompt, together, tokens_of
from tests.sglang.test_hicache import HICACHE, push_off_the_device
from tests.sglang.traffic import mixed_requests, texts
from tests.sidecar.beside_servers import Sidecars, descriptors
from tests.tally import Tally

RADIX = "--disaggregation-decode-enable-radix-cache"


@contextmanager
def with_sidecars(start_fleet, kind="plain", timeout=100, **arguments):
    """The servers that are named are guarded, and `stock` is not."""
    with Sidecars(*arguments, timeout=timeout) as sidecars:
        sidecars.start(*arguments)
        plans = {
            name: Plan("null" if name == "one" else name, "", own, kind, sidecars.variables(name))
            for name, own in arguments.items()
        }
        with start_fleet(**plans, stock=Plan(policy=None, kind=kind)) as fleet:
            sidecars.wait()
            fleet.sidecars = sidecars
            fleet.pair = Pair(fleet.prefill, fleet.decode) if "decode" in plans else None
            yield fleet


@pytest.fixture(scope="module")
def fleet(start_fleet):
    with with_sidecars(
        start_fleet, prefill="", decode="--page-size 1", one=f"{HICACHE} --page-size 16"
    ) as own:
        yield own


def right(fleet, prompt, **sampling):
    return tokens_of(fleet.stock.generate(prompt, **sampling))


def with_a_late_verdict(fleet, name, call):
    """The sidecar stands still until the request has long had all its tokens."""
    with ThreadPoolExecutor() as threads:
        with fleet.sidecars.frozen(name):
            response = threads.submit(call)
            with pytest.raises(TimeoutError):
                response.result(2)
        return response.result()


def test_healthy_traffic_has_the_right_text_and_is_ok(fleet, tally):
    requests = mixed_requests(24)
    unguarded = texts(fleet.stock.generate, requests)
    assert texts(fleet.pair.generate, requests) == texts(fleet.one.generate, requests) == unguarded
    tally.expect(24, "checks", check="verify", status="ok")
    tally.expect_at_least(1, "checks", check="kept_digest", status="ok")
    tally.none("findings")


@pytest.mark.parametrize("tokens", [1, 8, 400])
def test_a_bad_transfer_is_computed_again_whether_or_not_its_request_has_finished(fleet, tally, tokens):
    call = partial(
        fleet.pair.generate, prompt := new_prompt(), f"transit:9:all:{tokens}", max_new_tokens=tokens
    )
    assert tokens_of(with_a_late_verdict(fleet, "decode", call)) == right(
        fleet, prompt, max_new_tokens=tokens
    )
    assert tally.incident()["blame"] == "transit"


def test_nan_is_stopped_at_once_and_still_gets_its_blame(fleet, tally):
    call = partial(fleet.pair.generate, prompt := new_prompt(), "transit:nan:all:a")
    assert tokens_of(with_a_late_verdict(fleet, "decode", call)) == right(fleet, prompt)
    assert tally.incident(check="verify")["blame"] == "transit"


def test_a_stream_of_a_bad_transfer_ends_with_an_error(fleet, tally):
    call = partial(fleet.pair.generate, new_prompt(), "transit:9:all:stream", {"stream": True})
    text = with_a_late_verdict(fleet, "decode", call).text
    assert ("output_ids" in text, "kvguard failed this request" in text, '"length"' in text) == (
        True,
        True,
        False,
    )


@pytest.mark.parametrize("name", ["prefill", "one"])
def test_a_changed_prefix_is_computed_again_for_all_that_hit_it(fleet, tally, name):
    target, prompt = fleet.one if name == "one" else fleet.pair, new_prompt()
    for _ in range(2):  # so that it has its digests
        target.generate(prompt).raise_for_status()
    getattr(fleet, name).order("cached:9:all", prompt)
    prompts = [[*prompt, number] for number in (5, 6, 7)]
    responses = with_a_late_verdict(
        fleet, name, partial(together, [partial(target.generate, p) for p in prompts])
    )
    assert list(map(tokens_of, responses)) == [right(fleet, each) for each in prompts]
    assert tokens_of(target.generate(prompt)) == right(fleet, prompt), "its pages give no more hits"
    assert tally.incident(kind="late_write")["agent"]["worker"] == name


def test_a_bad_load_from_the_host_is_computed_again(fleet, tally):
    fleet.one.flush()
    prompts = new_prompt(), new_prompt()
    for prompt in prompts * 2:
        fleet.one.generate(prompt).raise_for_status()
    push_off_the_device(fleet.one)
    assert tokens_of(fleet.one.generate(prompts[0])) == right(fleet, prompts[0])
    tally.expect(1, "checks", check="store_load", status="ok")
    fleet.one.order("host:9:all")
    assert tokens_of(fleet.one.generate(prompts[1])) == right(fleet, prompts[1])
    assert tally.incident()["kind"] == "bad_reload"
    fleet.one.flush()


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "prefill", "decode", "fault", "ranks"),
    [
        ("short_conv", "", "", "state:9:all", 1),
        ("plain", "--tp-size 2", f"--tp-size 2 {RADIX}", "transit:9:1", 2),
        ("plain", "--pp-size 2", "--pp-size 2", "transit:9:all", 2),
        (
            "plain",
            "--disaggregation-transfer-backend mooncake",
            "--disaggregation-transfer-backend mooncake",
            "transit:9:all",
            1,
        ),
    ],
    ids=["recurrent state", "two ranks", "a pipeline", "mooncake"],
)
def test_other_caches_and_ranks(start_fleet, kind, prefill, decode, fault, ranks):
    with with_sidecars(start_fleet, kind, prefill=prefill, decode=decode) as fleet:
        tally, prompts = Tally(fleet.collector), [new_prompt() for _ in range(5)]
        healthy = together([partial(fleet.pair.generate, prompt) for prompt in prompts[1:]])
        assert list(map(tokens_of, healthy)) == [right(fleet, prompt) for prompt in prompts[1:]]
        tally.expect(4 * ranks, "checks", check="verify", status="ok")
        tally.none("findings")
        call = partial(fleet.pair.generate, prompts[0], f"{fault}:a")
        assert tokens_of(with_a_late_verdict(fleet, "decode", call)) == right(fleet, prompts[0])
        assert tokens_of(fleet.pair.generate(prompts[0])) == right(fleet, prompts[0])
        tally.expect_at_least(1, "findings", check="verify", blame="transit")


@pytest.mark.long
def test_25_outages_under_load_fail_no_request_and_raise_no_alarm(start_fleet):
    with with_sidecars(start_fleet, timeout=3, prefill="", decode="") as fleet:
        tally, servers = Tally(fleet.collector), {"prefill": fleet.prefill, "decode": fleet.decode}
        prompts = [new_prompt(150) for _ in range(40)]  # which are more than the pool holds
        unguarded = [right(fleet, prompt) for prompt in prompts]

        def is_right(number):
            return tokens_of(fleet.pair.generate(prompts[number // 2 % 40])) == unguarded[number // 2 % 40]

        fleet.sidecars.outages(1, servers, is_right)
        before = descriptors(*servers.values(), *fleet.sidecars.running.values())
        assert set(fleet.sidecars.outages(25, servers, is_right)) == {True}
        tally.none("findings")
        assert (
            tally.count("checks", check="verify", status="ok") > 5 < tally.count("unverified", check="verify")
        )
        eventually(lambda: descriptors(*servers.values(), *fleet.sidecars.running.values()) <= before)
