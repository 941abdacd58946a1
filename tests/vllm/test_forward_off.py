"""Which forward checks are off in which of vLLM's modes, by its own configuration."""

from types import SimpleNamespace

import pytest
from vllm import EngineArgs

from kvguard.check_types import CheckType
from kvguard.integrations.vllm.runner import Runner

FLAGS, LOGITS = CheckType.FORWARD, CheckType.LOGITS
NGRAM_GPU = {"method": "ngram_gpu", "num_speculative_tokens": 2, "prompt_lookup_max": 2}


def config_of(template, **options):
    model = template.vllm_config.model_config.model
    return EngineArgs(model, skip_tokenizer_init=True, enforce_eager=True, **options).create_engine_config()


def checks_that_are_off(template, config):
    own = template.model_executor.driver_worker.model_runner
    runner = Runner(SimpleNamespace(vllm_config=config, model_runner=own), None)
    return {check for check in (FLAGS, LOGITS) if runner.not_covered(check)}


@pytest.mark.parametrize(
    ("options", "off"),
    [({}, set()), ({"runner": "pooling"}, {FLAGS, LOGITS}), ({"speculative_config": NGRAM_GPU}, {FLAGS})],
    ids=["plain", "pooling", "ngram_gpu"],
)
def test_a_check_that_could_name_the_wrong_request_is_off(template, options, off):
    assert checks_that_are_off(template, config_of(template, **options)) == off


def test_the_logits_guard_is_off_for_a_diffusion_model(template, monkeypatch):
    config = config_of(template)
    monkeypatch.setattr(config.model_config, "is_diffusion", True)
    assert checks_that_are_off(template, config) == {LOGITS}
