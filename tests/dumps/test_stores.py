"""Names and shapes that the stores' own tests, in tests/vllm and tests/sglang, do not reach."""

import pytest
import torch

from tests.dumps.writers import CONFIG, by_token, kv


@pytest.fixture
def model(tmp_path):
    CONFIG.save_pretrained(folder := tmp_path / "my-models" / "tiny-llama")
    return folder


def write(file, own):
    own.contiguous().view(torch.uint8).numpy().tofile(file)
    return file


def chunk():
    """Returns [kv, layer, token, head, dim]. As in a trained model, each channel has its own mean."""
    own = by_token(kv())
    own = (own + own[:, :, :1]).transpose(0, 1)
    own[1, 2, 37, 1, 5] = torch.nan
    return own


def places(found):
    return [(each["layer"], each["token"], each["head"]) for each in found[1]["findings"]]


def test_a_model_that_is_not_here_gives_the_index_and_the_option(command, report, tmp_path, model):
    file = write(tmp_path / "nobody-none@2@1@-3f@bfloat16.pt", chunk()[..., 1:, :])
    code, out, _ = command("scan", file)
    assert (code, "--model" in out, f"[{((4 + 2) * 48 + 37) * 16 + 5}]" in out) == (1, True, True)
    assert places(report("scan", file, "--model", model)) == [("layers.2", 37, 0)]


def test_a_cut_chunk_is_refused(command, tmp_path, model):
    file = write(tmp_path / "tiny@1@0@3f@bfloat16.pt", chunk().flatten()[:-8])
    code, _, err = command("scan", file, "--model", model)
    assert (code, "cut short" in err) == (2, True)


def test_a_size_that_is_no_number_is_refused_and_not_replaced_by_its_default(command, tmp_path, model):
    config = model / "config.json"
    config.write_text(config.read_text().replace('"num_key_value_heads": 2', '"num_key_value_heads": "2"'))
    code, _, err = command("scan", write(tmp_path / "tiny@1@0@3f@bfloat16.pt", chunk()), "--model", model)
    assert (code, "num_key_value_heads" in err) == (2, True)


def test_values_that_show_no_order_are_said_not_to(command, tmp_path, model):
    file = write(tmp_path / f"{'ab' * 32}_tiny-dtype_float32_0_1.bin", torch.ones(2, 4, 16, 2, 16))
    assert "do not show its order" in command("scan", file, "--model", model)[1]
