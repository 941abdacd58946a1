"""HiCache's host tier and its file storage, on one server and on a prefill server."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.servers import eventually
from tests.sglang.servers import Pair, Plan, new_prompt, tokens_of
from tests.sglang.traffic import mixed_requests, texts

PAGE = 16
HICACHE = (
    "--enable-hierarchical-cache --hicache-io-backend direct --hicache-mem-layout layer_first "
    "--hicache-ratio 4 --max-total-tokens 1024 --chunked-prefill-size 128"
)
STORAGE = "--hicache-storage-backend file --hicache-storage-prefetch-policy wait_complete"
FILES = f"{HICACHE} --page-size {PAGE} {STORAGE}"


@pytest.fixture(scope="module")
def fleet(start_fleet, tmp_path_factory):
    folder = tmp_path_factory.mktemp("storage")
    storage = (("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", str(folder)),)
    with start_fleet(
        host=Plan(arguments=HICACHE),
        files=Plan(arguments=FILES, variables=storage),
        prefill=Plan("prefill", arguments=FILES, variables=storage),
        decode=Plan("decode", arguments=f"--page-size {PAGE}"),
        stock=Plan(policy=None),
    ) as started:
        started.folder, started.pair = folder, Pair(started.prefill, started.decode)
        yield started


def push_off_the_device(target):
    for _ in range(3):
        target.generate(new_prompt(500), max_new_tokens=1).raise_for_status()


def stored(fleet, prompt):
    """Has one server write the prompt to storage, and returns its files in order."""
    before = set(fleet.folder.rglob("*.bin"))
    fleet.files.generate(prompt, max_new_tokens=1)
    eventually(lambda: len(set(fleet.folder.rglob("*.bin")) - before) == len(prompt) // PAGE)
    fleet.files.flush()
    return sorted(set(fleet.folder.rglob("*.bin")) - before, key=lambda path: path.stat().st_mtime_ns)


@pytest.mark.parametrize("name", ["host", pytest.param("files", marks=pytest.mark.long), "pair"])
def test_healthy_loads_are_compared_and_raise_no_alarm(fleet, tally, name):
    (target := getattr(fleet, name)).control("fail")
    requests = mixed_requests(100, seed=len(name)) * 2
    assert texts(target.generate, requests, 4) == texts(fleet.stock.generate, requests)
    tally.none("findings")
    assert tally.count("checks", check="store_load", status="ok") > 10


@pytest.mark.parametrize(
    ("name", "policy", "value"),
    [("host", "recompute", "9"), ("host", "fail", "nan"), ("pair", "recompute", "9")],
)
def test_a_damaged_host_page_is_a_miss(fleet, tally, name, policy, value):
    (target := getattr(fleet, name)).control(policy)
    (server := fleet.prefill if name == "pair" else target).flush()
    target.generate(stem := new_prompt(200))
    push_off_the_device(target)
    server.order(f"host:{value}:all")
    for prompt in (stem + new_prompt(150), stem):
        assert tokens_of(target.generate(prompt)) == tokens_of(fleet.stock.generate(prompt))
    found = tally.incident(check="store_load")
    assert (found["blame"], found["action"]) == ("store", "recompute")
    assert found["kind"] == ("non_finite" if value == "nan" else "bad_reload")
    server.flush()


def test_under_observe_a_damaged_host_page_is_reported_and_used(fleet, tally):
    fleet.host.control("observe")
    fleet.host.generate(prompt := new_prompt(200))
    push_off_the_device(fleet.host)
    fleet.host.order("host:9:all")
    assert tokens_of(fleet.host.generate(prompt)) != tokens_of(fleet.stock.generate(prompt))
    assert tally.incident(check="store_load")["action"] == "continue"
    fleet.host.flush()


@pytest.mark.parametrize("name", ["files", "pair"])
@pytest.mark.parametrize("fault", ["bytes", "another page"])
def test_a_damaged_file_is_a_miss_on_the_server_that_wrote_it_and_on_another(fleet, tally, name, fault):
    (target := getattr(fleet, name)).control("recompute")
    files = stored(fleet, prompt := new_prompt(20 * PAGE + 3))
    data = files[3].read_bytes()
    files[3].write_bytes(files[4].read_bytes() if fault == "another page" else data[:-4096] + bytes(4096))
    for _ in range(2):
        assert tokens_of(target.generate(prompt)) == tokens_of(fleet.stock.generate(prompt))
    found = tally.incident(check="store_load")
    assert (found["kind"], found["blame"], found["store"]) == ("bad_reload", "store", "HiCache")


def test_another_servers_intact_files_are_ok(fleet, tally):
    stored(fleet, prompt := new_prompt(20 * PAGE + 3))
    assert tokens_of(fleet.pair.generate(prompt)) == tokens_of(fleet.stock.generate(prompt))
    tally.expect(1, "checks", check="store_load", status="ok", worker="prefill")


def test_its_files_are_scanned_with_no_option(fleet, command, tmp_path, monkeypatch):
    monkeypatch.chdir(fleet.folder.parent)
    Path("tiny").symlink_to(fleet.files.model)  # the files have the served name, which is usually the path
    model = json.loads(Path(fleet.files.model, "config.json").read_text())
    # A random model's layers look alike, unless tokens repeat. The order of the axes is told from that.
    _, bad = (Path(shutil.copy(file, tmp_path)) for file in stored(fleet, new_prompt(3) * 11))
    assert command("scan", tmp_path)[0] == 0
    values = np.fromfile(bad, np.float32).reshape(2, model["num_hidden_layers"], PAGE, -1)
    values[1, 1, 11, 0] = np.nan
    values.tofile(bad)
    (found,) = json.loads(command("scan", tmp_path, "--json")[1])["findings"]
    assert (found["sequence"], found["layer"], found["token"]) == (bad.name, "layers.1", 11)
