import json
import tracemalloc
from urllib.parse import quote

import pytest

from kvguard.collector import views
from kvguard.collector.receipts import ReceiptLog, find
from kvguard.events import Identity, Publisher, decode
from tests.collector.messages import ClockedState, finding, heartbeat, page_of
from tests.servers import eventually, get

TRACE = "0af7651916cd43dd8448eb211c80319c"


def line(request_id, state="intact", detail="", trace_id=""):
    return (
        json.dumps([request_id, state, detail, {"transfer": 70}, trace_id, False], ensure_ascii=False) + "\n"
    )


def states(own, text):
    found = json.loads(views.receipt_list(own.state, f"request_id={quote(text)}"))["receipts"]
    return [(each["state"], each["detail"]) for each in found]


def test_any_id_that_a_client_has_finds_the_receipt():
    own, name = ClockedState(), 'cmpl-"ü\\-0-1234abcd'
    own.beat(1, receipts=line("other") + line(name, "unchecked", "no_seal", TRACE))
    assert states(own, 'cmpl-"ü\\') == states(own, TRACE) == [("unchecked", "no_seal")]
    assert states(own, "no_seal") == states(own, "absent") == []
    with pytest.raises(ValueError, match="give the id"):
        states(own, "")


def test_a_finding_that_comes_after_the_receipt_outranks_it():
    (own := ClockedState()).beat(1, worker="d", receipts=line("late") + line("later"))
    own.state.ingest(finding("late", action="continue", reference="kvg-0123456789ab"))
    assert states(own, "late") == [("intact", ""), ("hurt", "continue")]
    assert states(own, "kvg-0123456789ab") == [("hurt", "continue")]


def test_the_page_leads_with_the_checked_share_and_shows_a_receipt_as_text():
    counts = [[["transfer", "ok"], 600], [["transfer", "unverified"], 100], [["computed", "ok"], 300]]
    own = ClockedState()
    own.beat(
        1,
        series={"kvguard_prompt_tokens_total": counts},
        receipts=line("<i>mine", "<s>", "<u>") + "mine, and no JSON",
    )
    page = page_of(own.state, "request_id=mine")
    assert page.index(">90%</b> of 1,000 prompt tokens") < page.index('id="suspects"')
    assert "85.7% of 700 transferred" in page
    assert "&lt;i&gt;mine" in page
    assert not any(tag in page for tag in ("<i>mine", "<s>", "<u>", "no receipt either"))
    assert "no receipt either" in page_of(own.state, "request_id=unknown")


@pytest.mark.parametrize("per_heartbeat", [1, 100])
def test_memory_stays_within_its_limit_and_the_newest_stay(per_heartbeat):
    log = ReceiptLog(limit := 1_000_000)
    tracemalloc.start()
    for number in range(count := 20_000 // per_heartbeat + 200):
        log.add(decode(heartbeat(1, receipts=line(f"request-{number}.") * per_heartbeat)))
    kept = [bool(find(log.batches, f"request-{number}.")) for number in (0, count - 1)]
    before = tracemalloc.get_traced_memory()[0]
    log.batches.clear()
    used = before - tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert (kept, limit / 2 < used <= limit) == ([False, True], True), used


def test_a_burst_of_the_longest_receipts_fits_into_heartbeats(running_collector):
    publisher = Publisher(running_collector.events, Identity(), None)
    for number in range(300):
        publisher.add_receipt(line(f"{number}:".ljust(256, "\x01")).strip().encode())
    publisher.declare("verify")
    eventually(lambda: json.loads(get(f"{running_collector.http}/receipts?request_id=299:"))["receipts"])
    publisher.close()
    assert not running_collector.total("kvguard_collector_refused_messages_total")
