"""A router gives the decode worker a prompt's token ids without its image, as Dynamo does for most models."""

import base64
import io
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from PIL import Image

from tests.models import saved_with_images
from tests.vllm.servers import Plan, attached, http, stock, tokens_of

pytestmark = pytest.mark.long

COLOURS = "red", "blue", "white", "green"


@pytest.fixture(scope="module")
def fleet(start_fleet, tmp_path_factory):
    own = partial(Plan, model=saved_with_images(tmp_path_factory.mktemp("models")))
    with start_fleet(
        prefill=own(stock("kv_producer"), variables=attached(WITH_LLAVA="1")),
        decode=own(stock("kv_consumer"), variables=attached(WITH_LLAVA="1")),
        unguarded=own(stock("kv_consumer"), variables=(("WITH_LLAVA", "1"),)),
    ) as fleet:
        yield fleet


def chat(server, colour, **options):
    Image.new("RGB", (32, 32), colour).save(png := io.BytesIO(), "PNG")
    image = {"url": f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"}
    content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "On day"}]
    body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "ignore_eos": True}
    answer = http.post(f"{server.url}/v1/chat/completions", json=body | {"return_token_ids": True, **options})
    return answer.raise_for_status().json()


def without_its_image(fleet, decode, salt, colour):
    sent = chat(fleet.prefill, colour, max_tokens=1, kv_transfer_params={"do_remote_decode": True})
    return decode.complete(sent["prompt_token_ids"], uuid.uuid4().hex, sent["kv_transfer_params"], salt)


def right_texts(fleet):
    return [chat(fleet.prefill, colour, max_tokens=8)["choices"][0]["token_ids"] for colour in COLOURS]


def test_each_request_gets_the_text_of_its_own_image_only_with_kvguard(fleet, tally):
    def texts(decode, at_once):
        send = partial(without_its_image, fleet, decode, uuid.uuid4().hex)
        with ThreadPoolExecutor(at_once) as threads:
            return list(map(tokens_of, threads.map(send, COLOURS * 3)))

    assert texts(fleet.unguarded, 1) != right_texts(fleet) * 3
    assert texts(fleet.decode, 1) == texts(fleet.decode, 4) == right_texts(fleet) * 3
    tally.none("findings")


def test_a_request_whose_placeholders_have_hit_other_blocks_fails(fleet, tally):
    ids = chat(fleet.prefill, "red", max_tokens=1)["prompt_token_ids"]
    fleet.decode.complete(ids, "only-placeholders", salt="spelt")
    assert without_its_image(fleet, fleet.decode, "spelt", "red").status_code == 500
    found = tally.incident()
    assert (found["kind"], found["differs"], found["action"]) == ("config_mismatch", "media", "fail")


def test_a_request_that_cannot_be_computed_again_is_said_to_have_failed(fleet, tally):
    sent = chat(fleet.prefill, "red", max_tokens=1, kv_transfer_params={"do_remote_decode": True})
    ids, params = sent["prompt_token_ids"], sent["kv_transfer_params"]
    assert fleet.decode.complete(ids, f"nan-at-token-{len(ids)}", params, uuid.uuid4().hex).status_code == 500
    assert {tally.incident(kind=kind)["outcome"] for kind in ("known_bad", "non_finite")} == {"failed"}
