"""Records a release: its documented examples, and a small file of each format as it writes it.

Run `python -m tests.compatibility.record tests/compatibility/COMMIT` on that commit, and keep the folder.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import zmq

from kvguard import Identity, Receiver, Sender, Watch
from kvguard.agents.work_queue import drain_all
from kvguard.events import publisher
from kvguard.integrations.common.envelope import seal_entry
from tests.caches import Paged
from tests.examples import fenced_blocks
from tests.integrations.test_stores import REMOTE, stored
from tests.servers import KVGUARD, collector_at, eventually, get

TOKENS = 40
FINGERPRINT = {"model": "released", "kv_scales": {"layers.1": (0.5, 2.0)}}
PREFILL, DECODE = (Identity(model_name="m", role=role, worker=f"{role}-0") for role in ("prefill", "decode"))


def cache(blocks):
    """Returns the same request on every release of torch, which random values would not be."""
    values = (torch.arange(2 * TOKENS * 2 * 8) % 251).view(2, TOKENS, 2, 8)
    return Paged({f"layers.{layer}": (values + layer).bfloat16() for layer in range(2)}, blocks)


def seal(**options):
    sender = Sender(cache([7, 3, 9]).pool, identity=PREFILL, **FINGERPRINT, **options)
    return sender.seal("req-1", [7, 3, 9], TOKENS, token_ids=range(TOKENS))


def damaged_transfer(**options):
    """Runs every kind of agent, so that each declares its series, and makes one finding."""
    target = cache([1, 2, 5])
    target.put(torch.nan, layer=1, token=20, head=1)
    Watch(target.pool, identity=DECODE, collector=options["collector"])
    sealed = seal(collector=options["collector"])
    Receiver(target.pool, identity=DECODE, **options).verify("req-1", target.blocks, TOKENS, [sealed])
    for each in list(publisher._publishers.values()):
        each.close()


def events():
    with zmq.Context() as context, context.socket(zmq.PULL) as socket:
        socket.rcvtimeo, messages = 60_000, []
        damaged_transfer(collector=f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}")
        while (text := b"".join(messages)).count(b'"closing":true') < 2 or b'"incident"' not in text:
            messages.append(socket.recv())
    return [each for each in messages if b'"closing":false' not in each]


def examples(root):
    pages = [root / "README.md", *sorted(root.glob("docs/*.md"))]
    found = {path: [each for each in fenced_blocks(path) if each[0]] for path in pages}
    found |= {path: [("python", path.read_text())] for path in sorted(root.glob("examples/*.py"))}
    return {str(path.relative_to(root)): blocks for path, blocks in found.items() if blocks}


def record(folder, scratch):
    (folder / "examples.json").write_text(json.dumps(examples(Path(__file__).parents[2]), indent=1) + "\n")
    stored(REMOTE, store_digest_dir=str(folder / "stored-digests"))
    drain_all(60)
    (folder / "seal.bin").write_bytes(seal().to_bytes())
    envelope = {"seals": [seal_entry(seal(), range(2))], "lease_ends": 1798300000.5}
    (folder / "kv-transfer-params.json").write_text(json.dumps({"kvguard": envelope}) + "\n")
    (watch := Watch(cache([7, 3, 9]).pool)).keep([7, 3])
    (folder / "digests.json").write_text(json.dumps(watch.digests([7, 3])) + "\n")
    (folder / "events.jsonl").write_bytes(b"\n".join(events()) + b"\n")
    with collector_at("tcp://127.0.0.1:0", "--state-dir", scratch, "--keep-days", 3650) as collector:
        damaged_transfer(collector=collector.events, evidence=scratch)
        eventually(lambda: collector.incidents() and collector.total("kvguard_checks_total") == 2)
        (folder / "peer.json").write_text(get(f"{collector.http}/peer?links") + "\n")
        collector.process.terminate()
        collector.process.wait()
    shutil.copyfile(scratch / "collector.sqlite", folder / "collector.sqlite")
    shutil.copyfile(next(scratch.glob("*.safetensors")), folder / "evidence.safetensors")
    subprocess.run([*KVGUARD, "keys", folder], check=True)  # they secure nothing but this test


if __name__ == "__main__":
    (release := Path(sys.argv[1])).mkdir()
    with TemporaryDirectory() as temporary:
        record(release, Path(temporary))
