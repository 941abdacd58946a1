"""The rules and the dashboards, as files."""

import json
import re

import jsonschema
import pytest
import yaml

from dashboards.generate import files
from kvguard.check_types import POSSIBLE_FINDINGS, CheckType, FindingKind, Reason
from kvguard.collector import advice
from kvguard.events.identity import Identity
from kvguard.events.metrics import METRICS
from tests.deploy.files import ALERTS, DASHBOARDS, PANELS, PROMETHEUS, ROOT, RULES, run

EXPRESSIONS = [
    *(rule["expr"] for group in RULES["groups"] for rule in group["rules"]),
    *(target["expr"] for panel in PANELS for target in panel["targets"]),
    *(variable["query"] for each in DASHBOARDS.values() for variable in each["templating"]["list"]),
]


def test_every_alert_has_a_case_in_which_it_fires_and_one_in_which_it_is_silent():
    run("promtool", "test", "rules", "rules_test.yaml", cwd=PROMETHEUS)
    tests = yaml.safe_load((PROMETHEUS / "rules_test.yaml").read_text())["tests"]
    for name in ALERTS:
        firing = [[name in str(check["exp_samples"]) for check in test["promql_expr_test"]] for test in tests]
        assert any(True in own and False in own for own in firing), name


def test_every_alert_has_a_severity_and_its_entry_in_the_runbook():
    entries = dict(
        re.findall(r"^## (KVGuard\w+)\n(.*?)(?=^## |\Z)", (ROOT / "docs/runbook.md").read_text(), re.M | re.S)
    )
    assert entries.keys() == ALERTS.keys()
    for name, rule in ALERTS.items():
        assert rule["annotations"]["runbook_url"] == f"docs/runbook.md#{name.lower()}"
        assert rule["annotations"]["page_url"].startswith("http://localhost:9742/")
        assert rule["labels"]["severity"].title() in entries[name]
        for step in advice.STEPS[name]:
            assert (step.text in entries[name], step.text in rule["annotations"]["description"]) == (
                True,
                True,
            )
    assert set(re.findall(r"KVGuard\w+", (PROMETHEUS / "alertmanager.yaml").read_text())) <= ALERTS.keys()


def test_every_kind_of_finding_but_the_warm_ups_raises_exactly_one_alert():
    pattern = r"max_over_time\(kvguard_last_finding_timestamp_seconds{(.*?)}"
    selectors = {name: own for name, rule in ALERTS.items() for own in re.findall(pattern, rule["expr"])}
    for check in CheckType:
        for kind, _ in POSSIBLE_FINDINGS[check]:
            labels = {"check": check, "kind": kind}
            matching = [
                alert
                for alert, each in selectors.items()
                if all(
                    re.fullmatch(value, labels[name]) for name, value in re.findall(r'(\w+)=~?"(.*?)"', each)
                )
            ]
            assert matching == ([] if kind == "warmup_residue" else [advice.alert_of(labels)]), labels


def test_no_rule_or_panel_names_a_metric_a_label_or_a_value_that_does_not_exist():
    known = {
        metric.name + suffix: {*metric.labels, *Identity.model_fields}
        for metric in METRICS
        for suffix in (("_bucket", "_sum", "_count") if metric.type == "histogram" else ("",))
    }
    known |= {
        rule["record"]: set() for group in RULES["groups"] for rule in group["rules"] if "record" in rule
    }
    blames = {blame for findings in POSSIBLE_FINDINGS.values() for _, blame in findings}
    words = {
        "drill",
        "probe",
        "ok",
        "unverified",
        "link",
        "node",
        "version",
        *CheckType,
        *FindingKind,
        *Reason,
        *blames,
    }
    for expression in EXPRESSIONS:
        for name, matchers in re.findall(r"([\w:]*kvguard_[\w:]+)(?:{(.*?)})?", expression):
            assert name in known, expression
            for label, values in re.findall(r'(\w+)[=!~]+"(.*?)"', matchers):
                assert label in known[name], expression
                assert label in Identity.model_fields or set(values.split("|")) <= words, expression


def test_the_dashboards_pass_grafanas_own_schema():
    schema = json.loads((ROOT / ".tools/grafana/dashboard.schema.json").read_text())
    for each in DASHBOARDS.values():
        jsonschema.validate(each, schema)
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(each | {"graphTooltip": "shared"}, schema)


def test_the_committed_dashboards_are_what_the_generator_writes():
    assert [path.name for path, text in files().items() if path.read_text() != text] == [], "make dashboards"
    assert all(panel["description"] and panel["fieldConfig"]["defaults"]["unit"] for panel in PANELS)
    for each in DASHBOARDS.values():
        assert [own["name"] for own in each["templating"]["list"]] == [
            "datasource",
            "model",
            "role",
            "worker",
        ]
