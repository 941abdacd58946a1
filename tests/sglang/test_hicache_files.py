"""`kvguard scan` on pages that SGLang's own host pool has laid out, and its file backend has written."""

import json
from types import SimpleNamespace

import pytest
import torch
from transformers import Qwen3NextConfig

from tests.dumps.test_stores import chunk
from tests.dumps.writers import CONFIG

KEY = "ab" * 32
# Each has the host's axes, as a permutation of [page, kv, layer, token, head, dim].
LAYOUTS = {
    "layer_first": lambda own: own[0],
    "page_first": lambda own: own[0].transpose(1, 2),
    "page_first_direct": lambda own: own.transpose(0, 1),
    "page_head": lambda own: own.permute(1, 0, 4, 3, 2, 5),
}


def store(folder, config):
    from sglang.srt.mem_cache.hicache_storage import HiCacheFile, HiCacheStorageConfig

    config.save_pretrained("tiny")
    return HiCacheFile(
        HiCacheStorageConfig(0, 1, 0, 1, 0, 1, False, False, True, "tiny-dtype_bfloat16"), folder
    )


def page(layout, values):
    from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

    host = SimpleNamespace(layout=layout, page_size=values.shape[2], kv_buffer=LAYOUTS[layout](values[None]))
    return MHATokenToKVPoolHost.get_data_page(host, 0)


def places(command, folder):
    found = json.loads(command("scan", folder, "--json")[1])["findings"]
    return [(each["layer"], each["token"], each["head"]) for each in found]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_told_from_the_values(command, layout):
    store("files", CONFIG).set(KEY, page(layout, chunk()))
    assert places(command, "files") == [("layers.2", 37, 1)]


def test_a_hybrids_folder_is_read_by_its_types(command):
    from sglang.srt.mem_cache.hicache_storage import PoolName
    from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost

    def write(folder, pool):
        host = object.__new__(MambaPoolHost)
        vars(host).update(layout="page_first", page_size=1, slot_state_buffers=[])
        vars(host).update(temporal_buffer=state, conv_buffer=[torch.randn(1, 4, 128, 3).bfloat16()])
        (files := store(folder, config)).set(KEY, page("page_first", values))
        files._write_page(pool, KEY, host, 0)

    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "num_hidden_layers": 8}
    sizes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    sizes |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    config = Qwen3NextConfig(layer_types=["linear_attention", "full_attention"] * 4, **sizes)
    state, values = torch.randn(1, 4, 4, 16, 16, generator=torch.manual_seed(0)), chunk().nan_to_num()
    write("good", PoolName.MAMBA)
    assert command("scan", "good")[0] == 0
    write("unknown", PoolName.DEEPSEEK_V4_C4)
    code, _, error = command("scan", "unknown")
    assert (code, "deepseek_v4_c4" in error, "--format" in error) == (2, True, False)
    state[0, 1, 2, 9, 5], values = torch.nan, chunk()
    write("bad", PoolName.MAMBA)
    assert sorted(places(command, "bad"), key=str) == [("layers.2.ssm", None, None), ("layers.5", 37, 1)]
