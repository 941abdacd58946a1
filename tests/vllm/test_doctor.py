import re

import pytest


@pytest.mark.parametrize(
    ("variables", "code", "words"),
    [
        ({}, 0, "protected +no .*KVGUARD_ATTACH=true"),
        ({"KVGUARD_ATTACH": "true"}, 0, "protected +yes"),
        ({"KVGUARD_ATTACH": "true", "KVGUARD_ENABLED": "false"}, 0, "protected +no .*unset KVGUARD_ENABLED"),
        ({"KVGUARD_ATTACH": "true", "VLLM_PLUGINS": ""}, 1, "failed +VLLM_PLUGINS leaves it out"),
        ({"KVGUARD_ATACH": "true"}, 1, "did you mean KVGUARD_ATTACH"),
    ],
)
def test_the_doctor_says_whether_a_server_would_be_guarded(
    command, monkeypatch, version, variables, code, words
):
    for name, value in {"COLUMNS": "300", "VLLM_LOGGING_LEVEL": "INFO", **variables}.items():
        monkeypatch.setenv(name, value)
    status, output, _ = command("doctor")
    assert (status, bool(re.search(words, output))) == (code, True), output
    assert re.search(rf"vLLM +ok +{version}\.0", output)
