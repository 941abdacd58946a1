"""Real servers with default settings, and a real sidecar beside each."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from tests.models import saved
from tests.servers import eventually
from tests.sidecar.beside_servers import Sidecars, descriptors
from tests.tally import Tally
from tests.vllm.servers import Plan, route, stock, story, tokens_of
from tests.vllm.test_families import BF16, PROMPTS, TP2


@contextmanager
def pair_with_sidecars(start_fleet, arguments=("", ""), timeout=100, transfer=stock, model=None, **others):
    with Sidecars("prefill", "decode", timeout=timeout) as sidecars:
        sidecars.start("prefill")  # the other starts after its server
        roles = zip(("prefill", "decode"), ("kv_producer", "kv_consumer"), arguments, strict=True)
        plans = {
            name: Plan(transfer(role), own, model, sidecars.variables(name)) for name, role, own in roles
        }
        with start_fleet(**plans, **others) as fleet:
            sidecars.start("decode")
            sidecars.wait()
            fleet.sidecars = sidecars
            yield fleet


@pytest.fixture(scope="module")
def fleet(start_fleet):
    with pair_with_sidecars(start_fleet) as own:
        yield own


def ask(fleet, name, number=0, sentences=6, salt=None, **options):
    return route(fleet.prefill, fleet.decode, story(number, sentences), name, salt, **options)


def unguarded(fleet, number=0, sentences=6):
    """A request with no transfer and no hit has nothing for a sidecar to check."""
    return tokens_of(fleet.decode.complete(story(number, sentences), "alone"))


def test_healthy_traffic_has_the_right_text_and_is_ok(fleet, tally):
    """With prefix hits on both sides, chunked prefill, and decoding under the sidecar's reads."""
    prompts = [(n % 2, 1 + n % 3 * 9) for n in range(12)]
    right = {prompt: unguarded(fleet, *prompt) for prompt in set(prompts)}
    with ThreadPoolExecutor(4) as threads:
        texts = threads.map(lambda prompt: tokens_of(ask(fleet, "healthy", *prompt, salt="shared")), prompts)
        assert list(texts) == [right[prompt] for prompt in prompts]
    tally.expect(12, "checks", check="verify", status="ok")
    tally.expect_at_least(1, "checks", check="kept_digest", status="ok")
    tally.none("findings")
    assert fleet.decode.call("backends") == ["sidecar"], "the worker itself reads nothing"


@pytest.mark.parametrize(
    ("fault", "kind", "blame"),
    [
        ("nan-at-source", "non_finite", "sender"),
        ("nan-on-the-way", "non_finite", "transit"),
        ("finite-on-the-way", "digest_mismatch", "transit"),
    ],
)
def test_a_bad_transfer_is_computed_again(fleet, tally, fault, kind, blame):
    assert tokens_of(ask(fleet, fault)) == unguarded(fleet)
    found = tally.incident(check="verify")
    assert (found["kind"], found["blame"], found["sender"]["worker"]) == (kind, blame, "prefill")


def test_a_stream_begins_before_its_verdict_and_ends_with_an_error(fleet, tally):
    params = fleet.prefill.prefill(story(0, 6), name := "finite-on-the-way")
    with ExitStack() as stack:
        with fleet.sidecars.frozen("decode"):
            lines = filter(
                None, stack.enter_context(fleet.decode.stream(story(0, 6), name, params)).iter_lines()
            )
            assert json.loads(next(lines).removeprefix("data: "))["choices"][0]["token_ids"]
        rest = "".join(lines)
    assert ('"error"' in rest, '"length"' in rest) == (True, False)


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_a_changed_prefix_is_computed_again(fleet, tally, side):
    server, right = getattr(fleet, side), unguarded(fleet, 1, 12)
    server.complete(story(1, 12), f"remember-{side}", salt=side).raise_for_status()
    assert tokens_of(server.complete(story(1, 12), "intact", salt=side)) == right  # so it has its digests
    server.spoil("finite", server.call("blocks_of", f"remember-{side}")[1:2])
    assert tokens_of(ask(fleet, "hit", 1, 12, salt=side)) == right
    assert eventually(lambda: tally.incidents(kind="late_write"))[0]["agent"]["worker"] == side


@pytest.mark.parametrize("method", ["sleep", "discard"])
def test_checks_resume_once_the_caches_memory_is_back(fleet, tally, method):
    assert fleet.decode.call("unmap_and_wake", method) == "True", "the sidecar must be given the memory anew"
    tokens_of(ask(fleet, "awake"))
    tally.expect(1, "checks", check="verify", status="ok")


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "prefill", "decode", "parts"),
    [
        ("hybrid", *[f"{BF16} --no-enable-prefix-caching"] * 2, ("conv", "ssm")),
        ("plain", "", TP2, ("last-layer",)),
        ("plain", "--pipeline-parallel-size 2", "", ("last-layer",)),
        ("sliding", "", "", ("last-layer",)),
    ],
    ids=["recurrent state", "unlike ranks", "a pipeline", "a window"],
)
def test_other_caches_and_ranks(start_fleet, tmp_path, kind, prefill, decode, parts):
    arguments = f"--skip-tokenizer-init {prefill}", f"--skip-tokenizer-init {decode}"
    with pair_with_sidecars(start_fleet, arguments, model=saved(kind, tmp_path)) as fleet:
        tally, ranks = Tally(fleet.collector), 1 + (decode == TP2)
        for prompt in (*PROMPTS[1:], [*PROMPTS[-1], 5]):
            route(fleet.prefill, fleet.decode, prompt, "healthy", "salt").raise_for_status()
        tally.expect(5 * ranks, "checks", check="verify", status="ok")
        tally.none("findings")
        right = tokens_of(fleet.decode.complete(PROMPTS[-1], "alone"))
        for part in parts:
            assert tokens_of(route(fleet.prefill, fleet.decode, PROMPTS[-1], f"finite-in-{part}")) == right
        tally.expect(len(parts), "findings", check="verify", blame="transit")


@pytest.mark.long
def test_a_server_with_no_connector(start_fleet):
    with Sidecars("one") as sidecars:
        sidecars.start("one")
        with start_fleet(one=Plan(None, variables=sidecars.variables("one"))) as fleet:
            tally, ask = (
                Tally(fleet.collector),
                lambda name: tokens_of(fleet.one.complete(story(1, 12), name, salt="a")),
            )
            right = ask("remember")
            assert ask("intact") == right
            fleet.one.spoil("finite", fleet.one.call("blocks_of", "remember")[1:2])
            assert (ask("hit"), ask("again")) == (right, right)
            assert tally.incident()["kind"] == "late_write"


@pytest.mark.long
def test_25_outages_under_load_fail_no_request_and_raise_no_alarm(start_fleet):
    with pair_with_sidecars(
        start_fleet,
        timeout=3,
        stock_prefill=Plan(stock("kv_producer")),
        stock_decode=Plan(stock("kv_consumer")),
    ) as fleet:
        tally, servers = Tally(fleet.collector), {"prefill": fleet.prefill, "decode": fleet.decode}
        right = [
            tokens_of(route(fleet.stock_prefill, fleet.stock_decode, story(n, 9), "a")) for n in range(3)
        ]

        def is_right(number):
            return tokens_of(ask(fleet, "healthy", number % 3, 9, f"salt-{number // 6}")) == right[number % 3]

        fleet.sidecars.outages(1, servers, is_right)
        before = descriptors(*servers.values(), *fleet.sidecars.running.values())
        assert set(fleet.sidecars.outages(25, servers, is_right)) == {True}
        tally.none("findings")
        assert (
            tally.count("checks", check="verify", status="ok") > 5 < tally.count("unverified", check="verify")
        )
        eventually(lambda: descriptors(*servers.values(), *fleet.sidecars.running.values()) <= before)
