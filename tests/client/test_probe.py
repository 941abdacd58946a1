"""The probe's logic, on a stand-in whose noise and faults are known."""

import json
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import pytest

from kvguard.client.judge import Result
from kvguard.client.paths import DEFAULT_TOKENS
from kvguard.client.probe import Probed
from kvguard.client.publishing import ProbePublisher
from kvguard.client.server import Server, base_url
from tests.client.commands import findings_in
from tests.client.stand_in import Model
from tests.examples import examples
from tests.servers import KVGUARD, eventually, free_port, get, running

BF16 = {"noise": 0.03, "grain": 0.125}
EMPTY = {"version": 1, "model": "", "is_chat": False, "answers": []}
EMPTY["plan"] = {"prompts": [], "twins": [], "neighbours": []}


@pytest.fixture
def probe(command):
    def run(*arguments):
        status, output, errors = command("probe", "--json", "--tokens", 15_000, *arguments)
        assert not errors or "Nothing was saved" in errors
        return status, findings_in(output)

    return run


@pytest.mark.parametrize(
    "options",
    [
        {},
        BF16,
        {"noise": 0.1},
        {"api": "chat"},
        {"api": "llama.cpp"},
        {"refuses": ("cache_salt",)},
        {"context": 150},
    ],
    ids=str,
)
def test_a_healthy_server_is_right(probe, serve, options):
    assert probe(serve(**options)) == (0, [{}])


@pytest.mark.parametrize(
    ("fault", "paths"),
    [
        ("hit", "hit leak"),
        ("batch", "batch"),
        ("long batch", "batch"),
        ("decode", "decode"),
        ("leak", "batch leak"),
    ],
)
def test_a_fault_is_put_on_its_path(probe, serve, fault, paths):
    assert probe(serve(fault=fault, **BF16)) == (1, [dict.fromkeys(paths.split(), "wrong")])


@pytest.mark.parametrize("fault", ["at random", "nan"])
def test_a_server_that_does_not_repeat_itself_is_wrong(probe, serve, fault):
    status, (found,) = probe(serve(fault=fault))
    assert (status, found["cold"]) == (1, "wrong")


def test_noise_that_could_hide_a_fault_is_neither_an_alarm_nor_right(probe, serve):
    status, (found,) = probe(serve(noise=0.4))
    assert (status, set(found.values())) == (2, {"inconclusive"})


def test_one_prompt_that_is_far_off_is_neither_an_alarm_nor_right(probe, serve):
    assert probe(serve(fault="once")) == (2, [{"batch": "inconclusive"}])


def test_nonsense_that_is_the_same_on_every_path_is_not_right(probe, serve):
    assert probe(serve(fault="nonsense")) == (2, [{"sense": "inconclusive"}])


def test_the_odd_one_of_three_is_named(probe, serve):
    assert probe(serve(**BF16), serve(weights=0.4, **BF16), serve()) == (1, [{}, {"peers": "wrong"}, {}])


def test_a_server_that_cannot_tell_two_apart_does_not_make_them_right(probe, serve):
    disputed = {"peers": "inconclusive"}
    assert probe(serve(), serve(has_logprobs=False), serve(weights=0.4)) == (1, [disputed, {}, disputed])


def test_the_examples_of_the_docs_pass(command, serve, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    urls = {f"node-{number}:8000": serve() for number in (1, 2, 3)}
    (script,) = examples("docs/prove-it.md", "Probe a server")
    for line in script.splitlines():
        assert command(*(urls.get(word, word) for word in line.split()[1:]))[0] == 0


def test_of_two_that_differ_neither_is_named(probe, serve):
    assert probe(serve(), serve(weights=0.4)) == (1, [{"peers": "inconclusive"}] * 2)


@pytest.mark.parametrize("grain", [0, 1 / 32, 1 / 8])
def test_servers_that_show_no_noise_may_differ_by_their_rounding(probe, serve, grain):
    assert probe(serve(grain=grain), serve(grain=grain, weights=0.07)) == (0, [{}, {}])


def test_a_server_that_is_down_does_not_hide_the_others(probe, serve):
    status, found = probe(serve(fault="batch"), f"127.0.0.1:{free_port()}")
    assert (status, found) == (1, [{"batch": "wrong"}, {"server": "inconclusive"}])


@pytest.mark.parametrize("as_saved", [bytes, lambda data: b"\xef\xbb\xbf" + data + b"\r\n"])
def test_a_baseline_finds_other_weights_later(probe, serve, tmp_path, as_saved):
    path = tmp_path / "baseline.json"
    assert probe(serve(**BF16), "--save", path) == (0, [{}])
    path.write_bytes(as_saved(path.read_bytes()))
    assert probe(serve(**BF16), "--against", path) == (0, [{}])
    assert probe(serve(weights=0.4, **BF16), "--against", path) == (1, [{"baseline": "wrong"}])
    assert probe(serve(api="chat"), "--against", path) == (2, [{"baseline": "inconclusive"}])


def test_a_baseline_of_version_1_still_opens(probe, serve):
    path = Path(__file__).parents[1] / "golden/probe-baseline-v1.json"
    assert probe(serve(), "--against", path) == (0, [{}])
    assert probe(serve(weights=0.4), "--against", path) == (1, [{"baseline": "wrong"}])


def test_a_wrong_server_replaces_no_baseline(probe, serve, tmp_path):
    (path := tmp_path / "baseline.json").write_text("earlier")
    assert probe(serve(fault="hit"), "--save", path)[0] == 1
    assert path.read_text() == "earlier"


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "is not a baseline"), ('{"version": 2}', "upgrade it"), (json.dumps(EMPTY), "is not a baseline")],
)
def test_a_file_that_is_no_baseline_is_refused_before_any_request(command, serve, tmp_path, text, cause):
    (path := tmp_path / "file").write_text(text)
    status, _, errors = command("probe", serve(model := Model()), "--against", path)
    assert (status, cause in errors, model.bodies) == (2, True, [])


@pytest.mark.parametrize("options", [{"has_logprobs": False}, {"refuses": ("logprobs",)}])
def test_with_no_logprobs_the_test_is_weaker_and_says_so(command, probe, serve, options):
    status, output, _ = command("probe", serve(**options), "--json")
    assert (status, "a weaker test" in output) == (0, True)
    assert probe(serve(fault="hit", **options)) == (1, [{"hit": "wrong", "leak": "wrong"}])


def test_a_hit_that_the_server_did_not_take_is_not_called_right(command, serve):
    _, output, _ = command("probe", serve(fault="no cache"), "--json")
    paths = {each["path"]: each["status"] for each in json.loads(output)["servers"][0]["paths"]}
    assert paths["hit"] == "not tested"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"key": "other"}, "needs an API key: set KVGUARD_API_KEY"),
        ({"raw": b"<html>\x1b[2J"}, "its answer is not of the API"),
        ({"raw": b'{"choices": []}'}, "its answer is not of the API"),
        ({"raw": b"[" * 100_000}, "its answer is not of the API"),
        ({"refuses": ("max_tokens",)}, "HTTP 400"),
        ({"gate": threading.Event()}, "no answer in 0.2 s"),
    ],
)
def test_a_server_that_cannot_be_probed_gets_its_cause(command, serve, options, cause):
    slow = ("--timeout", 0.2) if "gate" in options else ()
    status, output, _ = command("probe", serve(**options), *slow)
    assert (status, cause in " ".join(output.split()), "\x1b" in output) == (2, True, False)


@pytest.mark.parametrize("variable", ["KVGUARD_API_KEY", "OPENAI_API_KEY"])
def test_the_key_comes_from_the_environment(command, serve, monkeypatch, variable):
    url = serve(key="right")
    monkeypatch.setenv(variable, "wrong")
    assert "refuses the API key" in command("probe", url)[1]
    monkeypatch.setenv(variable, "right\r\n")
    assert command("probe", url)[0] == 0


def test_the_budget_holds_and_is_used(command, serve):
    (server,) = json.loads(command("probe", serve(), "--json")[1])["servers"]
    assert 0.8 * DEFAULT_TOKENS < server["tokens_in"] <= DEFAULT_TOKENS
    assert server["tokens_out"] <= 2000


def test_the_report_plots_the_wrong_path(command, serve):
    _, output, _ = command("probe", f"node-7={serve(fault='long batch')}")
    (line,) = (line for line in output.splitlines() if line.split()[:2] == ["batch", "wrong"])
    assert output.startswith("node-7 (made-up")
    assert line.split()[2].startswith("▁" * 12)
    assert set(line.split()[2][12:]) <= set("▆▇█")


@pytest.mark.parametrize(
    "text", ["h:1", " http://h:1/ ", "HTTP://h:1/v1", "h:1/v1/completions", "h:1/v1/chat/completions"]
)
def test_a_url_may_be_typed_in_any_usual_way(text):
    assert base_url(text) == "http://h:1"


@pytest.mark.parametrize("text", ["", "file:///dev/null", "127.0.0.1:port", "http://user:secret@127.0.0.1:1"])
def test_another_url_is_refused(command, text):
    status, _, errors = command("probe", text)
    assert (status, "URL" in errors or "HOST:PORT" in errors, "secret" in errors) == (2, True, False)


def test_dns_stands_for_each_address(command, serve):
    url = serve()
    _, output, _ = command("probe", f"dns+{url.replace('127.0.0.1', 'localhost')}", "--json")
    assert url in [each["url"] for each in json.loads(output)["servers"]]


def test_it_needs_no_torch(serve):
    program = "import sys; sys.modules.update(torch=None, numpy=None); from kvguard.cli import main; main()"
    assert (
        subprocess.run([sys.executable, "-c", program, "probe", serve()], capture_output=True).returncode == 0
    )


def test_with_every_a_wrong_worker_is_a_suspect_until_it_is_repaired(serve, running_collector):
    def suspects():
        listed = json.loads(get(f"{running_collector.http}/suspects"))["suspects"]
        return [(each["kind"], each["name"]) for each in listed]

    total, odd = partial(running_collector.total, role="probe"), Model(weights=0.5)
    servers = f"a={serve()}", f"b={serve(odd)}", f"c={serve()}"
    arguments = "probe", *servers, "--tokens=15000", "--every=1", f"--collector={running_collector.events}"
    with running([*KVGUARD, *arguments], stdout=subprocess.DEVNULL) as process:
        assert eventually(suspects) == [("worker", "b")]
        assert total("kvguard_audit_outlier", worker="b") == total("kvguard_audit_outlier") == 1
        found = {(each["agent"]["worker"], each["kind"]) for each in running_collector.incidents()}
        assert found == {("b", "wrong_answer")}
        assert "has given wrong answers" in get(running_collector.http)
        odd.weights = 0
        eventually(lambda: total("kvguard_checks_total", worker="b", status="ok") and not suspects())
        process.terminate()
        assert process.wait() == 0


@pytest.mark.parametrize("name_while_down", ["b", "127.0.0.1:9"])
def test_a_suspect_that_gives_no_answer_is_not_cleared(running_collector, name_while_down):
    def probed(name, model, status):
        return Probed(name, Server("127.0.0.1:9", 1, model), [Result("server", status, "")])

    def suspects():
        return [each["name"] for each in json.loads(get(f"{running_collector.http}/suspects"))["suspects"]]

    publisher = ProbePublisher([running_collector.events], None)
    try:
        for _ in range(2):
            publisher.publish([probed("b", "model", "wrong")])
        assert eventually(suspects) == ["b"]
        publisher.publish([probed(name_while_down, "", "inconclusive")])  # it cannot say what it is called
        eventually(lambda: running_collector.total("kvguard_checks_total", status="unverified"))
        assert running_collector.total("kvguard_checks_total", worker="b", model_name="model") == 3
        assert suspects() == ["b"]
    finally:
        publisher.publish([])
