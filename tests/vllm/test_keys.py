"""What the keys make of inputs and servers that do not run on a CPU, with stand-ins for vLLM's objects."""

from types import SimpleNamespace as Stand

import pytest
import torch
from PIL import Image
from transformers import AutoConfig
from vllm import SamplingParams
from vllm.multimodal.parse import ImageProcessorItems, MultiModalDataItems
from vllm.multimodal.processing.inputs import ProcessorInputs
from vllm.v1.request import Request

from kvguard.integrations.common.model_config import attention_keys
from kvguard.integrations.common.patcher import Patcher
from kvguard.integrations.vllm import introspect
from kvguard.integrations.vllm.content import RequestKeys, WeightsFingerprint
from kvguard.integrations.vllm.hook_table import TABLE
from kvguard.integrations.vllm.introspect import make_hashes_unique
from tests.vllm.servers import BLOCK


def media_keys(colour, field="pixel_values"):
    images = MultiModalDataItems({"image": ImageProcessorItems([Image.new("RGB", (4, 4), colour)])})
    (own,) = ProcessorInputs([1], images).get_mm_hashes("model", "sha256")["image"]
    item = Stand(mm_position=Stand(offset=3), mm_hash=own, identifier=own, data={field: None})
    request = Stand(lora_request=None, cache_salt=None, prompt_embeds=None, mm_features=[item])
    return RequestKeys(Stand(multimodal_config=None, model="model")).of(request)


def test_images_are_told_apart_by_vllms_own_hashes_and_made_up_embeddings_are_not_compared():
    red, blue = media_keys("red"), media_keys("blue")
    assert (red == media_keys("red"), red.keys() == blue.keys(), red == blue) == (True, True, False)
    assert media_keys("red", "image_embeds").keys() < red.keys()


def test_what_a_model_writes_into_its_rope_parameters_is_not_compared():
    config = Stand(hf_text_config=AutoConfig.for_model("llama"))
    before = attention_keys(config)
    config.hf_text_config.rope_parameters["num_key_value_heads"] = 4
    assert (attention_keys(config), before["attention/rope_theta"]) == (before, "10000")


def test_a_model_whose_layers_differ_in_their_heads_still_has_its_rope_compared():
    keys = attention_keys(Stand(hf_text_config=AutoConfig.for_model("gemma4_text")))
    assert "attention/full_attention.rope_theta" in keys


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr(introspect, "ranks", lambda: {"tp_rank": 0})

    def start(load_format="auto", offloaded=0, **options):
        weight = torch.zeros(8)
        model = Stand(named_parameters={"layers.0.input_layernorm.weight": weight}.items)
        config = Stand(
            model_config=Stand(hf_config=None, quantization=None),
            load_config=Stand(load_format=load_format),
            offload_config=Stand(prefetch=Stand(offload_group_size=offloaded)),
        )
        worker = Stand(vllm_config=config, model_runner=Stand(get_model=lambda: model), weight=weight)
        worker.load_model = worker.update_weights = worker.wake_up = lambda **_: None
        boundary = Stand(attempt=lambda _, call: call())
        patcher = Patcher(TABLE, pytest.fail)
        worker.keys = WeightsFingerprint(worker, patcher, boundary).keys
        worker.load_model(**options)
        return worker

    return start


def test_weights_are_read_again_after_a_wake(start):
    before = (worker := start()).keys()
    worker.weight += 1
    worker.wake_up()
    assert (worker.keys().keys(), worker.keys() == before) == (before.keys(), False)


def test_a_rank_that_joins_by_elastic_ep_is_read_once_it_has_its_weights(start):
    joining, running = start(load_dummy_weights=True), start()
    joining.weight += 1
    running.weight += 1
    running.wake_up()
    assert joining.keys() == running.keys() != {}


def test_dummy_weights_are_not_compared_until_an_update_and_prefetched_ones_never(start):
    dummy, offloading = start("dummy"), start(offloaded=4)
    assert dummy.keys() == offloading.keys() == {}
    dummy.update_weights()
    assert dummy.keys() == start().keys()


@pytest.mark.parametrize("length", [BLOCK - 5, 2 * BLOCK - 5, 3 * BLOCK])
def test_an_image_that_is_lacking_is_in_no_hash_that_another_request_can_have(template, length):
    first, second = (
        Request(name, [7] * length, SamplingParams(), None, block_hasher=template.request_block_hasher)
        for name in "ab"
    )
    make_hashes_unique(first, place := (length - 1) // BLOCK)
    for request in (first, second):
        request.append_output_token_ids([7] * 2 * BLOCK)
    assert set(first.block_hashes[place:]).isdisjoint(second.block_hashes)
