"""What a release stored or sent still opens."""

import json
import re
import shutil
from pathlib import Path

import msgspec
import pytest

from kvguard import Receiver, Seal, Watch
from kvguard.collector import State, views
from kvguard.collector.peers import Summary
from kvguard.events.keys import read_keys
from kvguard.integrations.common.envelope import Envelope
from tests.collector.messages import ClockedState, metrics_of
from tests.compatibility import record
from tests.integrations import test_stores as stores
from tests.integrations.small_engine import Engine
from tests.servers import collector_at, eventually, samples

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/seal.bin"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def with_sample(pattern):
    """For a format that not every release had."""
    paths = sorted(Path(__file__).parent.glob(f"*/{pattern}"))
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.parent.name)


def test_each_release_is_recorded():
    assert [folder.name for folder in RELEASES] == ["445b3df", "5729084"]


def outcomes(seals):
    """Verifies an intact copy of the recorded request, one with a flipped bit, and another prompt."""
    target = record.cache([1, 2, 5])
    receiver, ids = Receiver(target.pool, **record.FINGERPRINT), range(record.TOKENS)
    verdicts = [receiver.verify("r", target.blocks, 40, seals, token_ids=each) for each in (ids, ids[::-1])]
    target.flip(layer=0, token=39)
    verdicts.append(receiver.verify("r", target.blocks, 40, seals, token_ids=ids))
    return [(each.status, each.kind, each.blame) for each in verdicts]


OUTCOMES = [
    ("ok", None, None),
    ("corrupt", "config_mismatch", "config"),
    ("corrupt", "digest_mismatch", "transit"),
]


def test_its_seal_verifies(release):
    seal = Seal.from_bytes((release / "seal.bin").read_bytes())
    assert (outcomes([seal]), seal.sender) == (OUTCOMES, record.PREFILL)


def test_its_envelope_opens(release):
    envelope = Envelope.parse(json.loads((release / "kv-transfer-params.json").read_text())["kvguard"], "it")
    assert (outcomes(envelope.open(range(2))[0]), envelope.lease_ends) == (OUTCOMES, 1798300000.5)


def test_its_block_digests_compare(release):
    digests, watch = json.loads((release / "digests.json").read_text()), Watch(record.cache([1, 2, 5]).pool)
    assert [watch.reloaded(blocks, digests).status for blocks in ([1, 2], [2, 1])] == ["ok", "corrupt"]


@with_sample("stored-digests")
def test_its_digests_of_stored_blocks_compare(path, counts, tmp_path):
    entries, folder = stores.stored().entries, shutil.copytree(path, tmp_path / "digests")
    own = {"store": stores.REMOTE, "entries": entries, "policy": "recompute", "store_digest_dir": str(folder)}
    stores.load(Engine(**own))
    stores.damage(entries, "finite")
    stores.load(Engine(**own))
    assert counts.by("checks", "store_load") == {"ok": 1, "unverified": 1, "corrupt": 1}  # a doubt first


@with_sample("peer.json")
def test_its_message_to_another_collector_is_read(path):
    summary = msgspec.json.decode(path.read_bytes(), type=Summary)
    assert (summary.has_findings, "decode-0" in summary.places, bool(summary.windows)) == (True, True, True)


def test_its_events_are_counted_and_listed(release):
    state = State(clock=iter(range(0, 100, 2)).__next__)
    for line in (release / "events.jsonl").read_bytes().splitlines():
        state.ingest(line)
    (found,) = samples(metrics_of(state), "kvguard_findings_total", kind="non_finite", blame="transit")
    (incident,) = json.loads(views.incidents(state))["incidents"]
    assert (found.value, incident["token"], incident["sender"]["worker"]) == (1, 20, "prefill-0")


def test_there_is_still_every_series_and_key_that_it_sent(release):
    def sent(lines):
        clocked = ClockedState()
        for line in lines:
            clocked.state.ingest(line)
        (incident,) = (each["incident"] for each in map(json.loads, lines) if "incident" in each)
        for name in ("seal_ids", "seal_hash"):  # which are new in each run
            incident.pop(name, None)
        return {line.rpartition(" ")[0] for line in metrics_of(clocked.state).splitlines()}, incident

    old, old_incident = sent((release / "events.jsonl").read_bytes().splitlines())
    new, incident = sent(list(record.events()))
    gone = [each for each in old - new if "agent_info" not in each]
    assert len(old) > 200
    assert [
        each for each in gone if not re.search('check="kept_digest",kind="\\w+",blame="receiver"', each)
    ] == []
    assert old_incident.items() <= incident.items()


def test_its_evidence_is_scanned(release, command):
    code, out, _ = command("scan", release / "evidence.safetensors", "--json")
    report = json.loads(out)
    assert (code, report["request_id"], report["incident"]["blame"]) == (1, "req-1", "transit")
    assert [(each["layer"], each["block"], each["token"]) for each in report["findings"]] == [
        ("layers.1", 2, 20)
    ]


def test_its_collector_state_and_its_keys_are_used(release, tmp_path, monkeypatch):
    shutil.copy(release / "collector.sqlite", tmp_path)
    flags = "--state-dir", tmp_path, "--keep-days", 3650, "--key-file", release / "collector.key"
    with collector_at("tcp://127.0.0.1:0", *flags) as collector:
        (stored,) = collector.incidents()
        assert (stored["request_id"], stored["places"][0]["nan"]) == ("req-1", 1)
        monkeypatch.setenv("KVGUARD_KEY_FILE", str(release / "agent.key"))
        record.damaged_transfer(collector=collector.events)
        eventually(lambda: collector.total("kvguard_findings_total", check="verify") == 2)


def test_a_key_file_of_version_2_gives_the_keys_that_it_gave():
    keys = read_keys(Path(__file__).parents[1] / "golden/key-v2.json", "agent")
    assert (keys.collector[:16], keys.agent[:16]) == ("85cbd8a86daf2ff2", "f214946db56eb329")
