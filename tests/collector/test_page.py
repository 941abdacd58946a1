"""Tests the incident page in headless Chromium. KVGUARD_SCREENSHOT=FILE saves the README's picture."""

import json
import os
import shutil
import time

import pytest
from playwright.sync_api import sync_playwright

from kvguard.collector.page import INCIDENTS_SHOWN
from tests.collector.messages import finding, heartbeat
from tests.collector.test_limits import agent
from tests.servers import collector_at, eventually

SCREENSHOT = os.environ.get("KVGUARD_SCREENSHOT")
MARKUP = "\"'></title></summary><script>document.title='x'</script><img src=/a onerror=alert(1)>{{7*7}}&amp;"
MODEL = "llama-3.1-70b"

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")


def beat(worker, role, ok=0, corrupt=0, unverified=0):
    check = "verify" if role == "decode" else "seal"
    checks = [
        [[check, status], n] for status, n in (("ok", ok), ("corrupt", corrupt), ("unverified", unverified))
    ]
    series = {"kvguard_checks_total": checks, "kvguard_unverified_total": [[[check, "no_seal"], unverified]]}
    return heartbeat(1, worker, series=series, agent={"worker": worker, "role": role, "model_name": MODEL})


@pytest.fixture(scope="module")
def served():
    """Serves a fleet in which prefill-2 is the bad machine."""
    beats = [beat(f"prefill-{number}", "prefill", 9000) for number in range(3)]
    beats += [beat(f"decode-{n}", "decode", 8990 - 40 * n, 10, 40 * n) for n in range(3)]
    bad = [(f"model.layers.{layer}", block) for layer in range(41, 46) for block in (911, 37, 1204, 1205, 68)]
    places = [{"layer": layer, "block": block, "nan": 2048, "inf": 0} for layer, block in bad[:1] + bad[5:]]
    nan = {"blame": "sender", "places": places, "bad_blocks": [911, 37, 1204, 1205, 68], "num_bad_blocks": 5}
    nan["detail"] = "43008 NaN and 0 Inf, first in layer 'model.layers.41' at token 212, head 3"
    with collector_at() as collector, agent(collector) as socket:
        for number in range(30):
            own = nan if number % 9 != 1 else {"kind": "digest_mismatch", "places": []}
            ends = f"prefill-{2 if own is nan else number % 2}", f"decode-{number % 3}"
            name = f"cmpl-{number * 2654435761 % 16**8:08x}-0"
            socket.send(
                finding(name, *ends, MODEL, time.time() - 300 + 9 * number, **own, action="recompute")
            )
        eventually(lambda: [socket.send(each) for each in beats] and collector.total("kvguard_agent_up") == 6)
        yield collector, socket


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
    page, asked = browser.new_page(viewport={"width": 1200, "height": 1090}), []
    page.on("request", lambda request: asked.append(request.resource_type))
    page.goto(served[0].http)
    yield page
    assert set(asked) == {"document"}, "it needs no asset"


def column(page, table, number):
    return page.locator(f"{table} td:nth-child({number})").all_inner_texts()


def test_the_bad_machine_stands_out_and_an_incident_says_where_and_what_to_do(page):
    if SCREENSHOT:
        page.screenshot(path=SCREENSHOT)
    assert page.inner_text("#verified").split()[:3] == ["99.5%", "of", "27,000"]
    assert column(page, "#fleet", 1)[:3] == ["decode-2", "decode-1", "decode-0"]
    assert [column(page, "#by-sender", number)[0].strip() for number in (1, 2, 3)] == ["prefill-2", "26", "3"]
    assert column(page, "#by-receiver", 2) == ["10"] * 3
    newest = page.locator("details").first
    assert newest.locator(".map td.nan").count() == 21
    assert "drain it" in newest.inner_text()


def test_filters_links_and_pages(page):
    assert page.locator("details").count() == INCIDENTS_SHOWN
    page.click("#older")
    page.wait_for_url("**before=*")
    assert page.locator("details").count() == 30 - INCIDENTS_SHOWN
    page.select_option("[name=blame]", "transit")
    page.click("button")
    page.wait_for_url("**blame=transit*")
    assert page.locator("details").count() == page.locator("td.differs").count() == 4
    page.click("#by-sender >> text=prefill-1")
    page.wait_for_url("**worker=prefill-1*")
    assert page.locator("details").count() == 2
    assert json.loads(page.request.get(page.url.replace("/?", "/incidents?")).text())["total"] == 2


def test_markup_stays_text_in_every_place(page, served):
    collector, socket = served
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
    assert (page.locator("script, img").count(), page.title()) == (0, "kvguard: 1 incident")
