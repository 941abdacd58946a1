"""Our parsers, for a fuzzer. Each takes bytes, uses what it accepts, and may raise only ValueError."""

import json
import struct
import zlib
from contextlib import suppress
from functools import cache
from ipaddress import ip_network
from pathlib import Path
from tempfile import NamedTemporaryFile

import msgspec
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from kvguard import KVPool, Receiver, Seal
from kvguard.agents.seal import Manifest
from kvguard.collector import State, views
from kvguard.dumps.dump import Dump, Options
from kvguard.dumps.scan import scan_rows
from kvguard.evidence import Evidence
from kvguard.kernels import bind
from kvguard.layout.staging import StagingPlanner
from kvguard.sidecar import notices
from kvguard.sidecar.remote_pool import RemoteJob, RemotePool
from kvguard.sidecar.seal_exchange import SealFetcher
from tests.agents.transfers import pair
from tests.agents.transfers import seal as sealed
from tests.caches import Paged, request
from tests.collector.messages import metrics_of, page_of

GOLDEN = Path(__file__).parent / "golden"
_EVIDENCE = GOLDEN / "evidence-v1.safetensors"
_NUMBERS = [
    -1,
    0,
    1,
    2,
    3,
    15,
    16,
    17,
    255,
    4095,
    4096,
    *(2**n + d for n in (14, 24, 30, 31, 47, 63) for d in (-1, 0)),
]
_OTHERS = [
    None,
    True,
    0.5,
    1e30,
    1e308,
    "",
    "\0",
    "é" * 256,
    "opaque",
    "f32",
    "head",
    "row",
    "element",
    [],
    {},
    [[]],
]


def mutated(data, rng):
    """Changes one value of a JSON line, which gets further into a parser than a changed byte does."""
    text, _, rest = data.partition(b"\n")
    try:
        root = [json.loads(text)]
    except (ValueError, RecursionError):
        return data
    places, waiting = [], [root]
    while waiting:
        own = waiting.pop()
        for key in own if isinstance(own, dict) else range(min(len(own), 8)):
            places.append((own, key))
            waiting += [own[key]] * isinstance(own[key], dict | list)
    (own, key), (other, its_key), how = rng.choice(places), rng.choice(places), rng.random()
    if how < 0.1 and own is not root:
        del own[key]
    elif how < 0.2:
        own[key] = json.loads(json.dumps(other[its_key]))
    elif how < 0.6 and isinstance(own[key], list):
        own[key] = own[key][:4] * rng.choice([0, 2, 20, 300])
    else:
        own[key] = rng.choice(_NUMBERS if isinstance(own[key], int) and how < 0.9 else _OTHERS)
    return json.dumps(root[0]).encode() + b"\n" * bool(rest) + rest


@cache
def _receiver():
    return Receiver(pair()[1].pool, collector="")


def seal(data):
    """As it is, and as a manifest with the right checksum and the right number of digests."""
    with suppress(ValueError):
        Seal.from_bytes(data)
    groups = Manifest.model_validate_json(data).groups
    tables = bytes(min(sum(8 * len(g.heads) * (g.num_ranges + len(g.layers)) for g in groups), 4 << 20))
    body = struct.pack("<4sHII", b"KVGS", 1, 18 + len(data) + len(tables), len(data)) + data + tables
    own = Seal.from_bytes(body + zlib.crc32(body).to_bytes(4, "little"))
    for start in (0, 20):
        partial = _receiver().partial([1, 2, 5], 40, [own], start_token=start)
        verdict = _receiver().verify("r", [1, 2, 5], 40, [own], start_token=start, partials=[own, partial])
        assert "internal_error" not in (verdict.reason, partial.reason)
        assert verdict.status != "ok", "every digest is zero"


def event(data):
    state = State(clock=iter(range(0, 1000, 2)).__next__)
    state.ingest(data)
    state.prune_and_commit()
    try:
        for route in (metrics_of, views.incidents, page_of):
            route(state).encode()
    except ValueError as error:
        raise AssertionError("a message that was accepted breaks a route") from error
    assert not state.refusals.counts["not_stored"]
    state.close()
    if any(state.refusals.counts.values()):
        raise ValueError("the collector counted it as refused")


@cache
def _fetcher():
    return SealFetcher([ip_network("127.0.0.1")], 0, None)


@cache
def _staged():
    layout = Paged(request(layers=2), [0, 1, 2]).pool.layout
    spec = notices.PoolSpec.model_validate_json(seeds("layout")[0])
    pool = RemotePool(layout, spec.model_copy(update={"buffers": [(0, 0)] * 2}), 1 << 15)
    return pool, bind(pool.staged, [torch.zeros(pool.staging_bytes, dtype=torch.uint8).untyped_storage()], 1)


def notice(data):
    """Takes as JSON what a worker sends as MessagePack."""
    try:
        own = msgspec.json.decode(data, type=notices.Notice)
    except msgspec.DecodeError as error:
        raise ValueError(error) from None
    if isinstance(own, notices.Fetch | notices.Mismatched):
        _fetcher().parse_tickets(own.tickets)
    pool, backend = _staged()
    for packed in getattr(own, "jobs", ()):
        for piece in (job := RemoteJob(pool, packed, own.copies)).pieces():
            job.add(*job.scan(piece, backend))
        assert not job.result().suspects


def layout(data):
    planner = StagingPlanner(notices.PoolSpec.model_validate_json(data).layout())
    staged, runs, size = planner.plan(2)
    if size > 1 << 20:
        raise ValueError("a block is too large for this test")
    assert all(each.target + 2 * each.length <= size for each in runs)
    assert (
        KVPool(staged, [torch.zeros(size, dtype=torch.uint8).untyped_storage()]).scan([1], digest=True).clean
    )


def evidence(data):
    with NamedTemporaryFile() as file:
        save_file(load_file(_EVIDENCE), file.name, {"kvguard_evidence": data.decode()})
        opened = Evidence.open(Path(file.name))
        scan_rows(Dump(Path(file.name), Options(), Path()).rows(), int)
    list(map(Seal.from_bytes, opened.seals))


def seeds(name):
    if name == "seal":
        source = pair()[0]
        source.put(torch.nan, layer=1, token=20)
        made = [
            sealed(each, collector="", kv_scales={"layers.0": 1.0}) for each in (source, pair(layers=6)[0])
        ]
        return [each._manifest.model_dump_json().encode() for each in made]
    if name == "layout":
        orders = "kv block token head dim", "block head token kv dim", "head kv block dim token"
        layouts = (Paged(request(layers=1), [0, 1, 2], order=order).pool.layout for order in orders)
        rest = {"memory": "DRAM", "device": 0, "buffers": [[0, 2**62]]}
        return [json.dumps({**notices.PoolSpec.layout_fields(each), **rest}).encode() for each in layouts]
    if name == "evidence":
        with safe_open(_EVIDENCE, "pt") as opened:
            return [opened.metadata()["kvguard_evidence"].encode()]
    return (GOLDEN / f"{name}s-v{notices.VERSION if name == 'notice' else 1}.jsonl").read_bytes().splitlines()


PARSERS = {each.__name__: each for each in (seal, event, notice, layout, evidence)}
