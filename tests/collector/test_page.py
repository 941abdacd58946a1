"""Tests the incident page in headless Chromium. SCREENSHOTS=FOLDER saves the last screen of each test."""

import json
import os
import re
import shutil
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from random import Random
from threading import Thread

import pytest
from playwright.sync_api import sync_playwright

from benchmarks.campaigns.suspects import Fleet
from kvguard.collector import Collector
from kvguard.collector.page import ROWS_SHOWN
from tests.collector.messages import ClockedState, finding, heartbeat
from tests.collector.test_limits import agent
from tests.servers import collector_at, eventually, get

SCREENSHOTS = os.environ.get("SCREENSHOTS")
SCREENS = {"desktop": {"width": 1200, "height": 800}, "phone": {"width": 360, "height": 740}}
RULES = Path(__file__).parents[2] / "deploy/prometheus/rules.yaml"
STALE = {"check": "recycle", "kind": "stale_block", "blame": "worker", "detail": "1 NaN; now zeroed"}
MARKUP = "\"'></title></summary><script>document.title='x'</script><img src=/a onerror=alert(1)>{{7*7}}&amp;"
MODEL = "llama-3.1-70b"
_sequence = count(1)

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")


def beat(worker, role, ok=0, corrupt=0, unverified=0, recent=None):
    check = "verify" if role == "decode" else "seal"
    checks = [
        [[check, status], n] for status, n in (("ok", ok), ("corrupt", corrupt), ("unverified", unverified))
    ]
    series = {"kvguard_checks_total": checks, "kvguard_unverified_total": [[[check, "no_seal"], unverified]]}
    series["kvguard_policy"] = [[["recompute"], 1], [["observe"], 0]]
    about = {"version": "0.1.0", "release": "vllm 0.35.0", "node": f"gpu-{role[0]}{worker[-1]}"}
    identity = {"worker": worker, "role": role, "model_name": MODEL}
    return heartbeat(next(_sequence), worker, series=series, agent=identity, about=about, recent=recent)


@pytest.fixture(scope="module")
def served():
    """Serves a fleet in which prefill-2 is the bad machine."""
    bad = [(f"model.layers.{layer}", block) for layer in range(41, 46) for block in (911, 37, 1204, 1205, 68)]
    places = [{"layer": layer, "block": block, "nan": 2048, "inf": 0} for layer, block in bad[:1] + bad[5:]]
    nan = {"blame": "sender", "places": places, "bad_blocks": [911, 37, 1204, 1205, 68], "num_bad_blocks": 5}
    nan["detail"] = "43008 NaN and 0 Inf, first in layer 'model.layers.41' at token 212, head 3"
    with collector_at() as collector, agent(collector) as socket:
        links, sealed, accused = Counter(), defaultdict(str), defaultdict(list)
        for number in range(30):
            own = nan if number % 9 != 1 else {"kind": "digest_mismatch", "places": []}
            ends = f"prefill-{2 if own is nan else number % 2}", f"decode-{number % 3}"
            name, at = f"cmpl-{number * 2654435761 % 16**8:08x}-0", time.time() - 270 + 9 * number
            links[ends] += own is not nan
            sealed[ends[0]] += f"{number:016x}"
            accused[ends[1]] += [(ends[0], f"{number:016x}")] * (own is not nan)
            socket.send(
                finding(name, *ends, MODEL, at, **own, action="recompute", reference=f"kvg-{number:012x}")
            )

        def beats(is_first):
            for n in range(3):
                rows = [
                    ("verify", f"prefill-{m}", 3000, links[f"prefill-{m}", f"decode-{n}"]) for m in range(3)
                ]
                recent = (
                    {
                        "checks": [("seal", "", 9000, 26 * (n == 2))] * is_first,
                        "sealed": sealed[f"prefill-{n}"],
                    },
                    {"checks": rows * is_first, "accused": accused[f"decode-{n}"] * is_first},
                )
                socket.send(beat(f"prefill-{n}", "prefill", 9000, recent=recent[0]))
                counts = () if is_first else (8990 - 40 * n, 10, 40 * n)
                socket.send(beat(f"decode-{n}", "decode", *counts, recent=recent[1]))

        beats(True)
        eventually(lambda: beats(False) or collector.total("kvguard_checks_total") == 54_000)
        yield collector, socket, beats


@pytest.fixture(scope="module")
def browser():
    quiet = [
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]
    with sync_playwright() as playwright:
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[*quiet, rules])


@pytest.fixture(params=SCREENS)
def tab(browser, request):
    tab, asked = browser.new_page(viewport=SCREENS[request.param]), []
    tab.on("request", lambda request: asked.append(request.resource_type))
    yield tab
    if SCREENSHOTS:
        tab.screenshot(path=f"{SCREENSHOTS}/{request.node.name}.png")
    assert tab.evaluate("document.documentElement.scrollWidth") == tab.viewport_size["width"]
    assert set(asked) == {"document"}, "it needs no asset"
    tab.close()


@pytest.fixture
def page(tab, served):
    eventually(lambda: served[2](False) or served[0].total("kvguard_agent_up") >= 6)
    tab.goto(served[0].http)
    return tab


def column(page, table, number):
    return page.locator(f"{table} td:nth-child({number})").all_inner_texts()


def is_on_the_first_screen(page, selector):
    box = page.locator(selector).first.bounding_box()
    return box["y"] + box["height"] <= page.viewport_size["height"]


def submit(page, **fields):
    if fields.keys() - {"search"}:
        page.click("#filters summary")
    for name, value in fields.items():
        (page.select_option if name == "blame" else page.fill)(f"[name={name}]", value)
    with page.expect_navigation():
        page.click("button")


@contextmanager
def showing(tab, clocked):
    """Serves a state whose clock the test has set."""
    service = Collector("tcp://127.0.0.1:0", "127.0.0.1:0", clocked.state)
    (thread := Thread(target=service.run)).start()
    try:
        tab.goto(service.http)
        yield
    finally:
        service.stop()
        thread.join()


def test_the_first_screen_says_who_is_harmed_what_is_at_fault_and_what_to_do(page):
    assert page.inner_text("#users .answer") == "None found. The corrupt requests were stopped."
    assert page.inner_text("#fault h3") == "Suspect sender: prefill-2"
    assert "prefill-2: Take it out of rotation. For the blame sender" in page.inner_text("#do")
    assert (is_on_the_first_screen(page, "#do"), "has watched for only" in page.inner_text("#fault")) == (
        True,
        True,
    )
    figures = [page.inner_text(f"#{name} b") for name in ("intact", "corrupt", "unchecked")]
    assert figures == ["26,850", "30", "120"]
    assert page.locator("#corrupt .history span[title$='ago: 30']").count() == 1
    assert column(page, "#fleet", 1)[:2] == ["prefill-2 suspect", "decode-2"]
    assert [column(page, "#fleet", n)[0] for n in (5, 6)] == ["recompute", "vllm 0.35.0, kvguard 0.1.0"]
    assert page.locator("#fleet td.bad").all_inner_texts() == ["26"]
    newest = page.locator(".incident").first
    assert newest.locator(".map td.nan").count() == 21
    said = "answered correctly", "drain it", "The sender prefill-2", "Block id", "Layer", "none found"
    assert [each for each in said if each not in newest.inner_text()] == []


def test_a_quiet_suspect_is_below_the_one_that_fails_now(tab):
    fleet = Fleet(8, 2)
    for faults, seconds in (((0.5, 0), 30), ((0, 0), 240), ((0, 0.05), 60)):
        fleet.faults[0], fleet.faults[1] = faults
        fleet.run(seconds)
    with showing(tab, fleet.collectors[0]):
        assert tab.locator(".suspect h3").all_inner_texts() == [
            "Suspect sender: p1",
            "Earlier suspect sender: p0",
        ]
        assert "no finding for 5 min" in tab.inner_text(".quiet")


def test_a_fault_on_all_workers_is_the_loudest_state(tab):
    clocked = ClockedState()
    for number in range(90):
        ends = f"prefill-{number % 3}", f"decode-{number // 3 % 3}"
        for name in ends:
            clocked.state.ingest(beat(name, name[:-2], 10, 80))
        clocked.state.ingest(finding(str(number), *ends, MODEL, action="continue"))
    with showing(tab, clocked):
        assert tab.inner_text(".loudest .answer") == f"All workers of {MODEL}"
        assert tab.inner_text("#users .answer").startswith("Possibly")
        assert ("Drain no machine" in tab.inner_text("#do"), is_on_the_first_screen(tab, "#do")) == (
            True,
            True,
        )


def test_a_crash_and_a_storms_losses_are_shown(tab):
    clocked = ClockedState()
    clocked.beat(1, worker="decode-1", series={"kvguard_events_dropped_total": [[[], 4000]]})
    clocked.beat(1, worker="decode-0", crash="OutOfMemoryError", series={"kvguard_events_waiting": [[[], 7]]})
    clocked.state.ingest(finding("", None, "decode-1", **STALE))
    with showing(tab, clocked):
        assert tab.inner_text("#fault .answer") == "decode-0 crashed with OutOfMemoryError."
        assert "4,007 were dropped" in tab.inner_text("#unlisted")
        assert (tab.locator(".incident code").count(), tab.inner_text("dd.outcome")[:7]) == (0, "No user")


@pytest.mark.parametrize("start", ["", "?worker=prefill-1", "?blame=transit"])
def test_every_number_equals_the_list_behind_it(tab, start):
    clocked, random = ClockedState(), Random(0)
    for number in range(200):
        sender, worker = (
            random.choice([None, "prefill-1", "prefill-10"]),
            random.choice(["decode-0", "prefill-1"]),
        )
        clocked.state.ingest(beat(worker, worker[:-2]))
        own = {
            "blame": random.choice(["sender", "transit", "worker"]),
            "action": random.choice(["fail", "continue"]),
        }
        clocked.state.ingest(finding(str(number), sender, worker, MODEL, time.time() - number, **own))
    with showing(tab, clocked):
        tab.goto(tab.url + start)
        links = tab.locator("a.count").evaluate_all("all => all.map(each => [each.textContent, each.href])")
        assert len(links) > 10
        for number, address in links:
            assert f'id="total">{number}<' in get(address), address


def test_a_suspect_senders_own_view_shows_what_is_blamed_on_it(page):
    page.click("#fault h3 a")
    assert page.inner_text("#own") == "prefill-2 is a suspect, and is blamed for 26 of them. It found 0."


@pytest.mark.parametrize(
    ("alert", "labels", "total"),
    [
        ("NaNInTransfer", {"worker": "decode-0", "kind": "non_finite", "blame": "sender"}, 10),
        ("NaNInTransfer", {"worker": "decode-0", "kind": "non_finite", "blame": "transit"}, 0),
        ("BadLink", {"sender": "prefill-1", "worker": "decode-1"}, 2),
        ("BadNode", {"model_name": MODEL, "name": "gpu-p2"}, 26),
    ],
)
def test_an_alerts_link_opens_just_its_incidents_on_the_first_screen(page, alert, labels, total):
    link = re.search(rf'#kvguard{alert.lower()}\n.*9742/(.*)"', RULES.read_text())[1]
    page.goto(page.url + re.sub(r"{{ \$labels.(\w+) .*?}}", lambda match: labels[match[1]], link))
    assert page.inner_text("#total") == str(total)
    assert is_on_the_first_screen(page, ".incident .advice" if total else "#incidents")


def test_a_storm_is_one_row_that_leads_to_each_of_its_incidents(page):
    assert (page.locator(".incident").count(), page.inner_text(".times").split()[0]) == (5, "26")
    page.click(".incident a.count")
    page.wait_for_url("**each=1*")
    assert page.locator(".incident").count() == ROWS_SHOWN
    page.click("#older")
    page.wait_for_url("**before=*")
    assert page.locator(".incident").count() == 26 - ROWS_SHOWN
    page.click("a.own")
    page.wait_for_url("**/incidents/*")
    assert ("cmpl-00000000-0" in page.inner_text("dl"), "prefill-2" in page.inner_text(".suspect")) == (
        True,
        True,
    )
    assert page.request.get(page.url).json()["request_id"] == "cmpl-00000000-0"


def test_the_form_keeps_every_filter(page):
    page.goto(f"{page.url}?kind=digest_mismatch&sender=prefill-1&each=1")
    submit(page, blame="transit", since="15 min")
    assert (page.locator(".incident").count(), page.locator("#chips a").count()) == (2, 4)
    assert json.loads(get(page.url.replace("/?", "/incidents?")))["total"] == 2
    submit(page, since=page.inner_text(".incident .dim"))  # such as 2026-03-01 14:30:05 UTC
    assert page.locator(".incident").count() == 1


def test_search_takes_a_pasted_error_or_part_of_a_name(page):
    error = {"error": {"message": f"kvguard failed this request (incident kvg-{7:012x})", "param": "x" * 300}}
    for text, total in ((json.dumps(error), "1"), ("FILL-2", "26")):
        submit(page, search=text)
        assert page.inner_text("#total") == total
    submit(page, search="", worker="ode-1")
    assert page.inner_text("#total") == "10"


@pytest.mark.parametrize(
    ("path", "said"),
    [
        ("?wroker=a&blame=transit", "did you mean worker?"),
        ("?since=soon", "give a time ago"),
        ("incidents/kvg-1", "no such incident"),
        ("a/b/c", "Not found"),
    ],
)
def test_a_mistake_gives_the_page_with_a_message(page, served, path, said):
    assert page.goto(page.url + path).status in (400, 404)
    assert said in page.inner_text(".mistake")
    submit(page, search="9E3779")
    assert page.inner_text("#total") == "1"


def test_part_of_a_request_id_finds_its_incident_and_none_proves_little(page):
    for text, incidents in (("9E3779", 1), ("another", 0)):
        submit(page, search=text)
        assert page.locator(".incident").count() == incidents
    said = page.inner_text("#no-incident")
    assert ("nothing shows that it was checked" in said, "120 of 27,000" in said) == (True, True)


def test_with_only_a_drill_the_page_gives_the_setting_and_names_no_receiver(tab, command):
    with collector_at() as collector:
        assert command("drill", "--collector", collector.events)[0] == 0
        eventually(lambda: collector.total("kvguard_findings_total"))
        (page := tab).goto(collector.http)
        assert page.inner_text("#no-agent pre") == f"KVGUARD_ATTACH=true KVGUARD_COLLECTOR={collector.events}"
        assert ("A drill" in page.inner_text(".incident"), page.locator("#links").count()) == (True, 0)


def test_markup_stays_text_in_every_place(tab):
    clocked, page = ClockedState(), tab
    places = [{"layer": MARKUP, "block": 3, "nan": 1, "inf": 0}]
    own = dict.fromkeys(("check", "kind", "blame", "action", "detail", "layer"), MARKUP)
    clocked.state.ingest(beat(MARKUP, MARKUP, 1))
    clocked.beat(1, worker=MARKUP[1:], crash=MARKUP)
    clocked.state.ingest(finding(MARKUP, MARKUP, MARKUP, MARKUP, at=1e30, places=places, **own))
    with showing(page, clocked):
        submit(page, search=MARKUP, worker=MARKUP)
    assert page.inner_text("summary code") == page.input_value("[name=search]") == MARKUP
    assert column(page, "#fleet", 1) == [MARKUP]
    assert (page.locator("script, img").count(), page.title()[-10:]) == (0, "1 incident")
