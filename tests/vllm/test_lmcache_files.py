"""`kvguard scan` on the files that LMCache's own backends write."""

import asyncio
import json
import threading

import pytest
import torch

from tests.dumps.writers import CONFIG, HEADS, LAYERS, SIZE, TOKENS, by_token, kv
from tests.servers import eventually


@pytest.fixture
def loop():
    (thread := threading.Thread(target=(own := asyncio.new_event_loop()).run_forever)).start()
    yield own
    own.call_soon_threadsafe(own.stop)
    thread.join()


def store(backend, chunk, model, folder, loop):
    from lmcache.inprocess.v1.config import LMCacheEngineConfig
    from lmcache.inprocess.v1.metadata import LMCacheMetadata
    from lmcache.inprocess.v1.storage_backend.connector.fs_connector import FSConnector
    from lmcache.inprocess.v1.storage_backend.local_cpu_backend import LocalCPUBackend
    from lmcache.inprocess.v1.storage_backend.local_disk_backend import LocalDiskBackend
    from lmcache.utils import CacheEngineKey
    from lmcache.v1.memory_management import MemoryFormat

    sizes = {"chunk_size": TOKENS, "max_local_cpu_size": 0.01, "max_local_disk_size": 0.01}
    config = LMCacheEngineConfig.from_defaults(local_disk=str(folder), **sizes)
    shape = LAYERS, 2, TOKENS, HEADS, SIZE
    metadata = LMCacheMetadata(model, 1, 1, 0, 0, chunk.dtype, shape, chunk_size=TOKENS)
    memory = LocalCPUBackend(config, metadata, "cpu")
    values = memory.allocate(chunk.shape, chunk.dtype, MemoryFormat.KV_2LTD)
    values.tensor.copy_(chunk)
    key = CacheEngineKey(model, 1, 0, -1234567, chunk.dtype)
    if backend == "disk":
        (disk := LocalDiskBackend(config, loop, memory, "cpu", metadata=metadata)).submit_put_task(
            key, values
        )
        eventually(lambda: disk.contains(key))
        disk.close()
    else:
        connector = FSConnector(loop, memory, config, base_paths_str=str(folder))
        asyncio.run_coroutine_threadsafe(connector.put(key, values), loop).result(60)


@pytest.mark.parametrize("backend", ["disk", "fs"])
def test_a_nan_in_a_chunk_is_placed_with_no_option(command, tmp_path, loop, backend):
    CONFIG.save_pretrained(model := tmp_path / "model")
    chunk = by_token(kv()).transpose(0, 1).flatten(-2)
    store(backend, chunk, str(model), tmp_path / "clean", loop)
    chunk[1, 2, 37, 21] = torch.nan
    store(backend, chunk, str(model), tmp_path / "bad", loop)
    assert command("scan", tmp_path / "clean")[0] == 0
    code, out, _ = command("scan", tmp_path / "bad", "--json")
    found = [(each["layer"], each["token"], each["parts"]) for each in json.loads(out)["findings"]]
    assert (code, found) == (1, [("layers.2", 37, ["V"])])
