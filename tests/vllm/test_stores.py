"""Real servers with a store, guarded by the one setting: on disk, in host memory, LMCache and Mooncake's."""

import json
import sys
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from shutil import copytree
from socket import create_connection

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.servers import eventually, free_port, running
from tests.tally import Tally
from tests.vllm.servers import Plan, attached, connector, environment, story, tokens_of

FAULTS = {"nan": "non_finite", "finite": "bad_reload", "foreign": "bad_reload"}
HOST = {"cpu_bytes_to_use": 64 << 20}


def listens(port):
    with suppress(OSError), create_connection(("127.0.0.1", port), 1):
        return True


def example(folder):
    return connector("ExampleConnector", shared_storage_path=str(folder))


def tiered(folder):
    tiers = [{"type": "fs", "root_dir": str(folder)}]
    return connector("OffloadingConnector", **HOST, spec_name="TieringOffloadingSpec", secondary_tiers=tiers)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("stores")


@contextmanager
def serving(command, port, version, log):
    with (
        log.open("w") as file,
        running(command.split(), stdout=file, stderr=file, env=environment(version)) as own,
    ):
        eventually(lambda: own.poll() is not None or listens(port), 300)
        assert own.poll() is None, log.read_text()
        yield


@pytest.fixture(scope="module")
def lmcache(version, folder):
    """Starts LMCache's server. Its latest release does not start from 0.35 on, with or without kvguard."""
    if version >= "0.35":
        yield {}
        return
    port, files = free_port(), {"type": "fs", "base_path": str(folder / "lmcache-files")}
    command = (
        f"{Path(sys.executable).with_name('lmcache')} server --host 127.0.0.1 --port {port} "
        f"--http-host 127.0.0.1 --http-port {free_port()} --disable-observability "
        "--supported-transfer-mode auto --chunk-size 32 --l1-size-gb 0.2 --eviction-policy LRU "
        f"--l2-adapter {json.dumps(files, separators=(',', ':'))}"
    )
    address = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port}
    own = attached(SPOIL_LOADS_OF="LMCacheMPConnector")
    with serving(command, port, version, folder / "lmcache.log"):
        yield {"lmcache": Plan(connector("LMCacheMPConnector", **address), variables=own)}


@pytest.fixture(scope="module")
def mooncake(version, folder):
    port, path = free_port(), folder / "mooncake.json"
    command = (
        f"{Path(find_spec('mooncake').origin).with_name('mooncake_master')} --rpc_address 127.0.0.1 "
        f"--rpc_port {port} --metrics_host 127.0.0.1 --metrics_port {free_port()}"
    )
    config = {
        "metadata_server": "P2PHANDSHAKE",
        "master_server_address": f"127.0.0.1:{port}",
        "protocol": "tcp",
    }
    path.write_text(json.dumps(config | {"global_segment_size": 64 << 20, "local_buffer_size": 16 << 20}))
    own = attached(
        WITH_MOONCAKE="1",
        MOONCAKE_CONFIG_PATH=str(path),
        SPOIL_LOADS_OF="MooncakeStoreConnector",
    )
    with serving(command, port, version, folder / "mooncake.log"):
        yield Plan(connector("MooncakeStoreConnector", lookup_rpc_port=port), variables=own)


@pytest.fixture(scope="module")
def fleet(start_fleet, folder, lmcache, mooncake):
    with start_fleet(
        unguarded=Plan(None),
        example=Plan(example(folder / "example"), variables=attached()),
        host=Plan(connector("OffloadingConnector", **HOST), variables=attached()),
        tiered=Plan(tiered(folder / "tiered"), variables=attached()),
        mooncake=mooncake,
        **lmcache,
    ) as fleet:
        fleet.right = cache(lambda prompt: tokens_of(fleet.unguarded.complete(prompt, "right")))
        yield fleet


def server_of(fleet, name):
    return getattr(fleet, name, None) or pytest.skip(f"{name} does not run on this vLLM")


def ask(server, prompt, name="load"):
    """Only the store can have the prompt."""
    server.empty_prefix_cache()
    return tokens_of(server.complete(prompt, name, salt="stored"))


def until_loaded(fleet, server, prompt):
    """A store may save a while after its request has ended."""
    before = server.tokens_from("external_kv_transfer")

    def is_loaded():
        assert ask(server, prompt, "remember") == fleet.right(prompt)
        return server.tokens_from("external_kv_transfer") > before

    eventually(is_loaded)


def is_caught_once(fleet, tally, server, prompt, value, store, name="load"):
    assert ask(server, prompt, name) == ask(server, prompt, name) == fleet.right(prompt)
    found = tally.incident(check="store_load")
    assert (found["kind"], found["blame"], found["store"]) == (FAULTS[value], "store", store)
    tally.expect(1, "checks", check="store_load", status="corrupt")


@pytest.mark.parametrize("name", ["example", "host", "tiered", "lmcache", "mooncake"])
def test_healthy_loads_are_ok_and_give_the_unguarded_text(fleet, tally, name):
    server = server_of(fleet, name)
    assert ": compared with the digests in " in server.log.read_text()
    until_loaded(fleet, server, story(0))
    longer = f"{story(0)} {story(1)}"
    assert tokens_of(server.complete(longer, "with a prefix hit", salt="stored")) == fleet.right(longer)
    server.empty_prefix_cache()
    server.complete(story(0, 3), "a short prefix", salt="stored")
    assert tokens_of(server.complete(longer, "a hit and a load", salt="stored")) == fleet.right(longer)
    eventually(lambda: tally.count("checks", check="store_load", status="ok", worker=name))
    tally.none("unverified", check="store_load")
    tally.none("findings")


@pytest.mark.parametrize("value", FAULTS)
def test_damage_in_host_memory_is_caught(fleet, tally, value):
    until_loaded(fleet, fleet.host, prompt := story(1 + list(FAULTS).index(value)))
    fleet.host.call("take_foreign_block", fleet.host.call("blocks_of", "remember")[0])
    fleet.host.call("spoil_host_tier", value)
    is_caught_once(fleet, tally, fleet.host, prompt, value, "OffloadingConnector")


@pytest.mark.parametrize("value", FAULTS)
@pytest.mark.parametrize(
    ("name", "store"), [("lmcache", "LMCacheMPConnector"), ("mooncake", "MooncakeStoreConnector")]
)
def test_a_bad_load_from_a_server_is_caught(fleet, tally, name, store, value):
    until_loaded(fleet, server := server_of(fleet, name), prompt := story(1 + list(FAULTS).index(value)))
    server.call("take_foreign_block", server.call("blocks_of", "remember")[0])
    is_caught_once(fleet, tally, server, prompt, value, store, f"{value}-on-the-way")


def test_the_example_connectors_folder_is_scanned_with_no_option(fleet, folder, command, tmp_path):
    until_loaded(fleet, fleet.example, story(0))
    files = min((folder / "example").glob("*/*.safetensors"), key=lambda file: file.stat().st_mtime).parent
    assert command("scan", copytree(files, tmp_path / "kv" / files.name).parent)[0] == 0
    (path,) = (tmp_path / "kv").glob("*/*.3.*")
    kv = load_file(path)["kv_cache"].clone()
    kv[17, 5, 9] = torch.nan
    save_file({"kv_cache": kv}, path)
    (found,) = json.loads(command("scan", tmp_path / "kv", "--json")[1])["findings"]
    assert (found["layer"], found["token"], found["head"]) == (path.stem, 17, 5)


def test_the_file_tiers_folder_is_scanned_with_no_option(fleet, folder, command):
    until_loaded(fleet, fleet.tiered, story(0))
    eventually(lambda: any((folder / "tiered").rglob("*.bin")))
    code, out, error = command("scan", folder / "tiered")
    assert (code, "of shape (147456,), so places are by index" in out) == (0, True), out + error


def test_the_files_of_lmcaches_server_need_only_their_format(fleet, folder, command):
    until_loaded(fleet, server_of(fleet, "lmcache"), story(0))
    eventually(lambda: any((folder / "lmcache-files").glob("*.data")))
    file = next((folder / "lmcache-files").glob("*.data"))
    assert "--format" in command("scan", file)[2]
    code, out, err = command("scan", file, "--format", "f32")
    assert (code, "of shape (2, 6, 32, 12, 32)" in out) == (0, True), out + err


def spoil_example(files, others, value):
    """Its file has a layer of a whole prompt."""
    path, other = sorted(files)[2], sorted(others)[2]
    kv = load_file(other if value == "foreign" else path)["kv_cache"]
    save_file({"kv_cache": kv * {"nan": torch.nan, "finite": -9, "foreign": 1}[value]}, path)


def spoil_tiered(files, others, value):
    """Its file has all layers of a block."""
    for path, other in zip(files, others, strict=False):
        kv = torch.frombuffer(
            bytearray((other if value == "foreign" else path).read_bytes()), dtype=torch.float32
        )
        path.write_bytes((kv * {"nan": torch.nan, "finite": -9, "foreign": 1}[value]).numpy().tobytes())


@pytest.mark.parametrize(
    ("name", "store", "pattern", "spoil"),
    [
        ("example", "ExampleConnector", "*.safetensors", spoil_example),
        pytest.param("tiered", "OffloadingConnector", "*.bin", spoil_tiered, marks=pytest.mark.long),
    ],
)
def test_a_restarted_server_checks_what_is_on_disk(fleet, start_fleet, folder, name, store, pattern, spoil):
    server, files = getattr(fleet, name), []
    for number in range(1, 5):
        before = set((folder / name).rglob(pattern))
        until_loaded(fleet, server, story(number))
        files.append(eventually(lambda: len(new := set((folder / name).rglob(pattern)) - before) > 2 and new))  # noqa: B023
    server.kill()
    for own, value in zip(files, FAULTS, strict=False):
        spoil(own, files[-1], value)
    with start_fleet(restarted=server.plan) as again:
        tally = Tally(again.collector)
        assert ask(again.restarted, story(4)) == fleet.right(story(4))
        tally.expect(1, "checks", check="store_load", status="ok")
        for number, value in enumerate(FAULTS, 1):
            is_caught_once(fleet, Tally(again.collector), again.restarted, story(number), value, store)
