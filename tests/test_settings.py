import logging
import os
import re
from pathlib import Path

import pytest

import kvguard
from kvguard import Identity
from kvguard.events import Settings
from kvguard.events.settings import collector_endpoints, http_host_and_port
from kvguard.integrations.common.settings import GuardSettings
from kvguard.sidecar.options import Options
from kvguard.variables import NAMES, misspelt_variables, warn_of_misspelt_variables


def test_every_variable_that_is_read_is_listed():
    source = "".join(path.read_text() for path in Path(kvguard.__file__).parent.rglob("*.py"))
    by_name = re.findall(r'(?:environ\.get\(|is_switched_on\(|KEY_VARIABLES = )"(KVGUARD_\w+)"', source)
    assert {*by_name, *(f"KVGUARD_{name.upper()}" for name in GuardSettings.model_fields)} == set(NAMES)


@pytest.mark.parametrize(
    ("name", "right"),
    [
        ("KVGUARD_POLCY", "KVGUARD_POLICY"),
        ("KVGUARD_ATACH", "KVGUARD_ATTACH"),
        ("KVGAURD_ATTACH", "KVGUARD_ATTACH"),
        ("KV_GUARD_POLICY", "KVGUARD_POLICY"),
        ("kvguard_attach", "KVGUARD_ATTACH"),
        ("KVGUARD_MODEL", "KVGUARD_MODEL_NAME"),
    ],
)
def test_a_misspelt_variable_is_logged_with_the_right_name(monkeypatch, caplog, name, right):
    monkeypatch.setenv(name, "1")
    warn_of_misspelt_variables.cache_clear()
    with caplog.at_level(logging.WARNING):
        Settings.from_environment(), Settings.from_environment()
    assert caplog.messages == [f"kvguard: {name!r} is ignored: did you mean {right}?"]


def test_what_kubernetes_sets_for_a_service_is_not_reported(monkeypatch):
    ends = "PORT", "SERVICE_HOST", "SERVICE_PORT_EVENTS", "PORT_9741_TCP", "PORT_9741_TCP_ADDR"
    names = [f"{service}_{end}" for service in ("KVGUARD", "KVGUARD_COLLECTOR") for end in ends]
    monkeypatch.setattr(os, "environ", dict.fromkeys([*names, *NAMES, "kvguard_policy", "PATH"], "1"))
    assert list(misspelt_variables()) == []


def test_a_misspelt_field_is_warned_of_and_a_messages_is_not(recwarn):
    Identity.model_validate_json('{"later": 1}')
    assert not recwarn
    with pytest.warns(UserWarning, match="'model' is ignored: did you mean model_name"):
        Identity(model="llama")


SIZES = {"500Mi": 500 << 20, "1Gi": 1 << 30, "1.5gi": 3 << 29, "500M": 5 * 10**8, "8k": 8000, "1e9": 10**9}
SIZES |= {"500,000": 500_000, "1_000_000": 10**6, " 64 MiB ": 64 << 20, "500mb": 5 * 10**8, "1GiB/s": 1 << 30}


@pytest.mark.parametrize(("text", "size"), SIZES.items())
def test_sizes_are_read_as_people_write_them(monkeypatch, text, size):
    for name in ("evidence_max_bytes", "sweep_bytes_per_second"):
        monkeypatch.setenv(f"KVGUARD_{name.upper()}", text)
        assert getattr(GuardSettings.from_environment(), name) == size
    assert Options(staging=text).size("staging", 1) == size


@pytest.mark.parametrize(
    ("text", "cause"),
    [("500m", "write 500M"), ("1,500GB", "decimal point"), ("1,5GB", "not a size"), ("1 000", "not a size")],
)
def test_an_ambiguous_size_is_refused(monkeypatch, text, cause):
    monkeypatch.setenv("KVGUARD_EVIDENCE_MAX_BYTES", text)
    with pytest.raises(ValueError, match=f"KVGUARD_EVIDENCE_MAX_BYTES.*{cause}"):
        Settings.from_environment()


def test_addresses_are_read_as_people_write_them():
    for text in (
        "kvguard.ns.svc",
        "tcp://kvguard.ns.svc/",
        "kvguard.ns.svc:9741",
        "TCP://kvguard.ns.svc:9741/",
    ):
        assert collector_endpoints(text) == ["tcp://kvguard.ns.svc:9741"]
    for text in ("9741", ":9741", "http://kvguard:9742"):
        with pytest.raises(ValueError, match=r"HOST:PORT|to listen on"):
            collector_endpoints(text)
    assert http_host_and_port(" HTTP://127.0.0.1:9742/") == ("127.0.0.1", 9742)
    assert http_host_and_port(":9742") == ("*", 9742)


CLEAN = {"policy": "fail", "on_unverified": "recompute", "share": "0.5"}
CLEAN |= {
    "sidecar": "false",
    "required": "true",
    "audit": "off",
    "check_timeout": "3",
}
CLEAN |= {"sweep_bytes_per_second": "1Mi", "heartbeat_seconds": "2", "seal_port_offset": ""}


@pytest.mark.parametrize("typed", ["{} ".format, "{}\r".format, " \t{}\r\n".format, str.upper, str.title])
def test_spaces_line_ends_and_letter_case_around_a_value_change_nothing(monkeypatch, typed):
    def read(change):
        for name, value in CLEAN.items():
            monkeypatch.setenv(f"KVGUARD_{name.upper()}", change(value))
        return GuardSettings.from_environment()

    assert read(typed) == read(str)
    assert read(typed).sidecar is False
