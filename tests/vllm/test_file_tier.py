"""`kvguard scan` on blocks that vLLM's own file tier has named and written."""

import json
from pathlib import Path

import pytest
import torch

from tests.dumps.test_stores import chunk
from tests.dumps.writers import CONFIG

ATTENTION = {"tokens_per_block": 48, "layer_names": [f"model.layers.{n}.self_attn.attn" for n in range(4)]}
STATES = {"tokens_per_block": 48, "layer_names": [f"model.layers.{n}.linear_attn" for n in range(4, 8)]}
ORDERS = {"by head": (1, 3, 2, 0, 4), "by token": (1, 2, 3, 0, 4), "transposed": (1, 3, 0, 4, 2)}


@pytest.fixture
def write(tmp_path):
    from vllm.v1.kv_offload.base import make_offload_key
    from vllm.v1.kv_offload.file_mapper import FileMapper
    from vllm.v1.kv_offload.tiering.fs.io import _store_block

    def written(name, pages, groups, dtype="bfloat16"):
        CONFIG.save_pretrained(model := tmp_path / "model")
        mapper = FileMapper(str(tmp_path / name), str(model), 48, 1, 1, 1, 1, 1, 0, dtype, groups)
        (config := Path(mapper.get_config_file_path())).parent.mkdir(parents=True)
        config.write_text(json.dumps(mapper.get_run_config()))
        for group, page in enumerate(pages):
            data = memoryview(page.contiguous().view(torch.uint8).numpy())
            _store_block(
                mapper.get_file_name(make_offload_key(bytes(32), group)), data, 0, data.nbytes, False
            )
        return tmp_path / name

    return written


@pytest.mark.parametrize("order", ORDERS)
def test_a_nan_is_placed_rightly_or_only_by_its_index(command, write, order):
    block = chunk().permute(ORDERS[order])
    assert command("scan", write("good", [block.nan_to_num()], [ATTENTION]))[0] == 0
    (file,) = write("bad", [block], [ATTENTION]).rglob("*.bin")
    (found,) = json.loads(command("scan", file, "--json")[1])["findings"]
    place = (file.name, None, None) if order == "transposed" else (ATTENTION["layer_names"][2], 37, 1)
    assert (found["layer"], found["token"], found["head"]) == place


def test_what_has_no_known_type_is_named_and_shows_no_nan(command, write):
    block = chunk().permute(ORDERS["by head"]).nan_to_num()
    state = torch.randn(block.numel() // 2, generator=torch.manual_seed(0))
    code, _, error = command("scan", write("hybrid", [block, state], [ATTENTION, STATES]))
    assert (code, f"{block.nbytes:,} bytes have no NaN" in error, "--format" in error) == (2, True, False)
    folder = write("fp8", [block.to(torch.float8_e4m3fn)], [ATTENTION], "fp8")
    assert [command("scan", folder, *flags)[0] for flags in ((), ("--format", "fp8_e4m3"))] == [2, 0]
