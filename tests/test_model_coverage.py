"""`kvguard doctor --model`, on the configurations that Transformers writes for each family."""

import json

import pytest
from transformers import AutoConfig

from kvguard.cli.model_coverage import coverage
from kvguard.model_config import read_config

FAMILIES = {
    "llama": {"attention"},
    "deepseek_v3": {"MLA"},
    "deepseek_v32": {"MLA", "a sparse indexer"},
    "deepseek_v4": {"compressed rows and their compressor's state", "a sparse indexer"},
    "qwen3_next": {"attention", "recurrent state"},
    "qwen3_5": {"attention", "recurrent state"},
    "kimi_k25": {"MLA"},
    "kimi_linear": {"MLA", "recurrent state"},
    "glm4_moe": {"attention"},
    "glm_moe_dsa": {"MLA", "a sparse indexer"},
    "gemma3": {"attention", "sliding-window attention"},
    "gemma4": {"attention", "sliding-window attention"},
    "gpt_oss": {"attention", "sliding-window attention"},
    "llama4": {"attention", "chunked local attention"},
    "jamba": {"attention", "recurrent state"},
    "falcon_mamba": {"recurrent state"},
}


@pytest.mark.parametrize(("family", "caches"), FAMILIES.items())
def test_each_familys_caches_are_named_and_scanned(family, caches, tmp_path):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    rows = coverage(read_config(str(tmp_path)))
    assert {row.cache.split(", ")[0] for row in rows} - {"draft layers"} == caches
    assert {row.state for row in rows} == {"scanned"}


def test_what_is_not_covered_gives_status_1(command, tmp_path):
    AutoConfig.for_model("whisper").save_pretrained(tmp_path)
    status, text, _ = command("doctor", "--model", str(tmp_path))
    assert (status, "cross-attention" in text, "not covered" in text) == (1, True, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_layer_type_that_is_new_is_unknown_and_stays_text(command, tmp_path, encoding):
    config = {"model_type": "new", "layer_types": ["[/red]"], "num_nextn_predict_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding)
    status, text, _ = command("doctor", "--model", str(tmp_path / "config.json"))
    assert (status, "[/red]" in text, "unknown" in text, "draft layers" in text) == (0, True, True, True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "config.json"), ("", "not JSON"), ("[]", "no model_type"), ("[" * 10**5, "not JSON")],
    ids=["absent", "empty", "a list", "nested"],
)
def test_a_folder_with_no_configuration_is_refused(command, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "config.json").write_text(content)
    status, _, error = command("doctor", "--model", str(tmp_path))
    assert (status, cause in error) == (2, True)


def test_a_name_that_is_no_model_is_refused(command):
    status, _, error = command("doctor", "--model", "/no/such/folder")
    assert (status, "is no folder" in error) == (2, True)
