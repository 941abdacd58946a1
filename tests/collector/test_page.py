"""Tests the incident page in headless Chromium. KVGUARD_SCREENSHOT=FILE saves the README's picture."""

import json
import os
import shutil
import time
from collections import Counter, defaultdict
from itertools import count

import pytest
from playwright.sync_api import sync_playwright

from kvguard.collector.page import ROWS_SHOWN
from tests.collector.messages import finding, heartbeat
from tests.collector.test_limits import agent
from tests.servers import collector_at, eventually

SCREENSHOT = os.environ.get("KVGUARD_SCREENSHOT")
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
        links, sealed = Counter(), defaultdict(str)
        for number in range(30):
            own = nan if number % 9 != 1 else {"kind": "digest_mismatch", "places": []}
            ends = f"prefill-{2 if own is nan else number % 2}", f"decode-{number % 3}"
            name, at = f"cmpl-{number * 2654435761 % 16**8:08x}-0", time.time() - 300 + 9 * number
            links[ends] += own is not nan
            sealed[ends[0]] += f"{number:016x}"
            socket.send(
                finding(name, *ends, MODEL, at, **own, action="recompute", seal_hash=f"{number:016x}")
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
                    {"checks": rows * is_first},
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


@pytest.fixture
def page(browser, served):
    page, asked = browser.new_page(viewport={"width": 1200, "height": 1330}), []
    page.on("request", lambda request: asked.append(request.resource_type))
    eventually(lambda: served[2](False) or served[0].total("kvguard_agent_up") >= 6)
    page.goto(served[0].http)
    yield page
    assert set(asked) == {"document"}, "it needs no asset"


def column(page, table, number):
    return page.locator(f"{table} td:nth-child({number})").all_inner_texts()


def test_the_bad_machine_comes_first_and_an_incident_says_where_and_what_to_do(page):
    if SCREENSHOT:
        page.screenshot(path=SCREENSHOT)
    assert page.inner_text(".suspect h2") == "Suspect sender: prefill-2 26 requests hit"
    assert page.locator(".suspect").bounding_box()["y"] < page.locator("form").bounding_box()["y"]
    figures = [page.inner_text(f"#{name} b") for name in ("intact", "corrupt", "unchecked")]
    assert figures == ["26,850", "30", "120"]
    assert page.locator("#corrupt .history span[title$='ago: 30']").count() == 1
    assert column(page, "#fleet", 1)[:2] == ["prefill-2 suspect", "decode-2"]
    assert [column(page, "#fleet", n)[0] for n in (5, 6)] == ["recompute", "vllm 0.35.0, kvguard 0.1.0"]
    assert [column(page, "#by-sender", number)[0].strip() for number in (1, 2, 3)] == ["prefill-2", "26", "3"]
    assert column(page, "#by-receiver", 2) == ["10"] * 3
    newest = page.locator("details").first
    assert newest.locator(".map td.nan").count() == 21
    assert all(each in newest.inner_text() for each in ("drain it", "Block id", "Layer", "none found"))


def test_a_storm_is_one_row_that_leads_to_each_of_its_incidents(page):
    assert (page.locator("details").count(), page.inner_text("summary .count").split()[0]) == (5, "26")
    page.click("a.all")
    page.wait_for_url("**each=1*")
    assert page.locator("details").count() == ROWS_SHOWN
    page.click("#older")
    page.wait_for_url("**before=*")
    assert page.locator("details").count() == 26 - ROWS_SHOWN
    page.click("a.own")
    page.wait_for_url("**/incidents/*")
    assert "cmpl-00000000-0" in page.inner_text("dl")
    assert page.request.get(page.url).json()["request_id"] == "cmpl-00000000-0"
    page.click("text=prefill-2")
    page.wait_for_url("**/?worker=prefill-2")


def test_filters_and_links(page):
    page.select_option("[name=blame]", "transit")
    page.click("button")
    page.wait_for_url("**blame=transit*")
    assert page.locator("details").count() == page.locator("td.differs").count() == 4
    page.click("#by-sender >> text=prefill-1")
    page.wait_for_url("**worker=prefill-1*")
    assert page.locator("details").count() == 2
    assert json.loads(page.request.get(page.url.replace("/?", "/incidents?")).text())["total"] == 2
    newer = page.inner_text("summary .dim")  # such as 2026-03-01 14:30:05 UTC
    page.fill("[name=since]", newer)
    page.click("button")
    page.wait_for_url("**since=2*")
    assert page.locator("details").count() == 1


def test_part_of_a_request_id_finds_its_incident_and_none_proves_little(page):
    for text, incidents in (("9E3779", 1), ("another", 0)):
        page.fill("[name=request_id]", text)
        page.click("button")
        page.wait_for_url(f"**request_id={text}*")
        assert page.locator("details").count() == incidents
    said = page.inner_text("#no-incident")
    assert ("nothing shows that it was checked" in said, "120 of 27,000" in said) == (True, True)


@pytest.mark.parametrize("path", ["", "?request_id=none", "incidents/"])
def test_it_fits_a_phone(page, served, path):
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(f"{served[0].http}/{path}{served[0].incidents()[0]['id'] if path == 'incidents/' else ''}")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("#fleet td:visible", has_text="recompute").count() == (path != "incidents/") * 6


def test_with_only_a_drill_the_page_gives_the_setting_and_names_no_receiver(browser, command):
    with collector_at() as collector:
        assert command("drill", "--collector", collector.events)[0] == 0
        eventually(lambda: collector.total("kvguard_findings_total"))
        (page := browser.new_page()).goto(collector.http)
        assert page.inner_text("#no-agent pre") == f"KVGUARD_ATTACH=true KVGUARD_COLLECTOR={collector.events}"
        assert ("A drill" in page.inner_text("summary"), page.locator("#by-receiver").count()) == (True, 0)


def test_markup_stays_text_in_every_place(page, served):
    collector, socket, _ = served
    places = [{"layer": MARKUP, "block": 3, "nan": 1, "inf": 0}]
    own = dict.fromkeys(("check", "kind", "blame", "action", "detail", "layer"), MARKUP)
    socket.send(beat(MARKUP, MARKUP, 1))
    socket.send(finding(MARKUP, MARKUP, MARKUP, MARKUP, at=1e30, places=places, **own))
    eventually(lambda: len(collector.incidents()) == 31)
    for name in ("request_id", "worker"):
        page.fill(f"[name={name}]", MARKUP)
    page.click("button")
    page.wait_for_url("**request_id=*")
    assert page.inner_text("summary code") == page.input_value("[name=request_id]") == MARKUP
    assert column(page, "#fleet", 1) == [MARKUP]
    assert (page.locator("script, img").count(), page.title()[-10:]) == (0, "1 incident")
