"""What a server does when kvguard cannot guard it, and what `kvguard doctor` says."""

import re
from pathlib import Path

import pytest
import yaml

from kvguard.integrations.sglang.hook_table import TABLE
from tests.hook_rows import says_what_it_is
from tests.later_release import name_of
from tests.sglang.servers import Pair, Plan, new_prompt, servers, tokens_of
from tests.tally import Tally

# Without one of these three, kvguard does not get as far as the other rows.
FIRST = "HookRegistry.register", "HookType.AROUND", "Scheduler.init_tp_model_worker"


def test_a_release_that_cannot_be_hooked_serves_and_says_all_that_it_lacks(start_fleet):
    renamed = [row for row in TABLE.rows if row.key not in FIRST]
    with start_fleet(lacking=Plan(variables=(("RENAMED", " ".join(map(name_of, renamed))),))) as fleet:
        assert len(tokens_of(fleet.lacking.generate(new_prompt()))) == 8
        says_what_it_is(fleet.lacking, fleet.collector, renamed)


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"KVGUARD_SHARE": "half"}, "kvguard: KVGUARD_SHARE is 'half': it must be a valid number"),
        (
            {"KVGUARD_REQUIRED": "true", "RENAMED": "reads:HookType.AROUND"},
            "REQUIRED is set, .*AROUND is missing",
        ),
        pytest.param(
            {"KVGUARD_REQUIRED": "true", "RENAMED": "calls:RequestRetirer.abort"},
            "REQUIRED is set, .*RequestRetirer.abort is missing",
            marks=pytest.mark.long,
        ),
    ],
)
def test_a_server_that_must_not_run_unguarded_does_not_start(tmp_path, variables, words):
    plan = Plan(variables=tuple(variables.items()))
    with pytest.raises(AssertionError, match="has ended"), servers("", tmp_path, refused=plan):
        pass
    assert re.search(words, (tmp_path / "refused.log").read_text())


@pytest.mark.long
def test_no_exception_of_ours_leaves_a_hook_or_parts_the_ranks(start_fleet):
    def broken(*methods):
        return (("BREAK", " ".join(f"kvguard.integrations.{each}" for each in methods)),)

    radix = [
        f"common.radix_cache:RadixCacheGuard.{each}" for each in ("hit", "computed", "rejections", "cached")
    ]
    faults = broken("sglang.rank:RankGuard.described", "sglang.allocations:Allocations._note", *radix)
    with start_fleet(
        has_hook_errors=True,
        prefill=Plan("prefill", "fail", variables=faults),
        decode=Plan(
            "decode", "fail", "--tp-size 2 --disaggregation-decode-enable-radix-cache", variables=faults
        ),
    ) as fleet:
        tally, pair, prompt = Tally(fleet.collector), Pair(fleet.prefill, fleet.decode), new_prompt()
        assert tokens_of(pair.generate(prompt)) == tokens_of(pair.generate(prompt))
        tally.expect(2, "unverified", check="seal", reason="internal_error")
        tally.expect(4, "unverified", check="verify", reason="internal_error")


@pytest.mark.parametrize(
    ("variables", "code", "words"),
    [
        ({}, 0, "absent +it is idle until KVGUARD_ATTACH=true"),
        ({"KVGUARD_ATTACH": "true", "KVGUARD_POLICY": "fail"}, 0, "(?s)policy fail.*protected +yes"),
        ({"KVGUARD_ATTACH": "true", "SGLANG_PLUGINS": "other"}, 1, "failed +SGLANG_PLUGINS leaves it out"),
        (
            {"KVGUARD_ATTACH": "true", "KVGUARD_SIDECAR": "true"},
            0,
            "protected +no.*a sidecar has no audit",
        ),
    ],
)
def test_the_doctor_says_whether_the_plugin_will_attach(command, monkeypatch, variables, code, words):
    for name, value in {"COLUMNS": "300", **variables}.items():
        monkeypatch.setenv(name, value)
    status, output, _ = command("doctor")
    assert (status, bool(re.search(words, output))) == (code, True), output
    assert "1.0.1 has everything that kvguard hooks" in output


@pytest.mark.parametrize(
    "frame",
    [b"", b"\xff", b"[]", b'{"seals": 1}', b'{"seals": [{}]}', pytest.param(b"[" * 100_000, id="deep")],
)
def test_a_malformed_envelope_is_a_reason_and_no_error(frame):
    from kvguard.integrations.sglang.frames import envelope_from

    seals, problem = envelope_from([frame]).open(range(1))
    assert (seals, "malformed" in problem) == ([], True)


def test_sglang_and_its_router_take_the_arguments_of_the_example_in_deploy():
    from sglang.srt.server_args import prepare_server_args
    from sglang_router.launch_router import parse_router_args

    resources = yaml.safe_load_all((Path(__file__).parents[2] / "deploy/sglang/pair.yaml").read_text())
    pods = (each["spec"]["template"]["spec"] for each in resources if each["kind"] == "Deployment")
    *own, router = (each["containers"][0]["args"] for each in pods)
    assert [prepare_server_args(each).disaggregation_mode for each in own] == ["prefill", "decode"]
    assert parse_router_args(router).prefill_urls == [("http://sglang-prefill:30000", 8998)]
