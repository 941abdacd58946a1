"""Builds events, and a collector's state whose clock the test sets."""

import json
import time
from itertools import count
from pathlib import Path

from kvguard.collector import views
from kvguard.collector.exposition import exposition
from kvguard.collector.query import Query
from kvguard.collector.state import GATHER_SECONDS, State
from tests.servers import samples

MESSAGES = (Path(__file__).parent.parent / "golden/events-v1.jsonl").read_bytes().splitlines()
FINDING = next(message for message in map(json.loads, MESSAGES) if message["type"] == "finding")
_sequence = count()


def finding(request_id, sender="p", worker="d", model="m", at=None, **fields):
    incident = {**FINDING["incident"], "request_id": request_id, **fields}
    incident["sender"] = sender and {"worker": sender, "role": "prefill", "model_name": model}
    own = {"agent": {"worker": worker, "role": "decode", "model_name": model}, "sequence": next(_sequence)}
    return json.dumps(
        {**FINDING, **own, "time": time.time() if at is None else at, "incident": incident}
    ).encode()


def heartbeat(count, boot="a", sequence=None, worker="w", **more):
    series = {"kvguard_checks_total": [[["verify", "ok"], count]]}
    envelope = {
        "version": 1,
        "boot": boot,
        "sequence": sequence or count,
        "time": 0,
        "agent": {"worker": worker},
    }
    return json.dumps({"type": "heartbeat", **envelope, "series": series, **more}).encode()


def metrics_of(state):
    return "".join(exposition(state.scrape())[1])


def page_of(state, query=""):
    return "".join(views.fleet_page(state, Query.parse(query)))


class ClockedState:
    def __init__(self, folder=None, **options):
        self.now = -GATHER_SECONDS
        self.state = State(folder, clock=lambda: self.now, **options)
        self.now = 0

    def beat(self, *arguments, **options):
        self.state.ingest(heartbeat(*arguments, **options))

    def suspects(self):
        return json.loads(views.suspects(self.state))["suspects"]

    def values(self, name="kvguard_checks_total", **labels):
        labels |= {"status": "ok"} if name == "kvguard_checks_total" else {}
        return [sample.value for sample in samples(metrics_of(self.state), name, **labels)]
