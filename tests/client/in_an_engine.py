"""What must hold of a drill and of receipts in every engine. Each engine's tests call these."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from random import Random

from kvguard.client.prompts import new_prompt
from kvguard.client.server import Server
from tests.client.commands import ALL_STAGES, drill, passed_stages
from tests.servers import eventually, get, samples

PROMPTS = [new_prompt(Random(seed), 12).text for seed in range(3)]


def client(url):
    return Server(url, 300, "tiny", "test")


def receipts(collector, request_id, count=1):
    def found():
        listed = json.loads(get(f"{collector.http}/receipts?request_id={request_id}"))["receipts"]
        return len(listed) >= count and listed

    return eventually(found)


def a_drill_passes_beside_traffic_whose_text_stays(url, collector):
    def send_until_stopped():
        texts = set()
        for prompt in cycle(PROMPTS):
            texts.add((prompt, client(url).complete(prompt, 8, "shared").text))
            if stop.is_set() and len(texts) >= len(PROMPTS):
                return texts

    right, stop = {(prompt, client(url).complete(prompt, 8).text) for prompt in PROMPTS}, threading.Event()
    with ThreadPoolExecutor(2) as threads:
        traffic = [threads.submit(send_until_stopped) for _ in range(2)]
        try:
            status, output = drill(url, collector)
        finally:
            stop.set()
    assert (status, passed_stages(output)) == (0, ALL_STAGES), output
    assert [each.result() for each in traffic] == [right] * 2
    metrics = collector.settled()
    assert {each.labels["check"] for each in samples(metrics, "kvguard_findings_total") if each.value} == {
        "drill"
    }
    assert not samples(metrics, "kvguard_link_findings_total") + samples(metrics, "kvguard_suspect")
    assert {(each["kind"], each["blame"], each["sender"]) for each in collector.incidents()} == {
        ("drill", "none", None)
    }


def a_drill_with_another_secret_does_nothing(url, collector):
    before = collector.incidents()
    status, output = drill(url, collector, "a-guess-that-is-long-enough")
    assert (status, "no server damaged a block" in output) == (2, True), output
    assert collector.incidents() == before


def counted(metrics, **labels):
    return sum(each.value for each in samples(metrics, "kvguard_prompt_tokens_total", **labels))
