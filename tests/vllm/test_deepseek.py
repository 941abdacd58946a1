"""DeepSeek V4's caches, which no CPU here can serve.

vLLM's own layers, planner and allocator make the tensors. Its Triton kernels write them, in the interpreter.
"""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from kvguard import Receiver, Sender
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.vllm.cache_config import cache_groups, layer_specs
from kvguard.integrations.vllm.formats import cache_layers
from kvguard.integrations.vllm.specs import Platform
from tests import triton_interpreter

planning = pytest.importorskip("vllm.v1.core.kv_cache_planning", reason="this drives the planner of 0.35")
pytestmark = pytest.mark.long
BLOCKS, KERNEL_BLOCK = 64, 256


class Cache:
    """One rank's, in memory that is otherwise all NaN."""

    def __init__(self, template, block_size):
        from vllm.config import set_current_vllm_config
        from vllm.v1.kv_cache_layout import KVCacheLayout
        from vllm.v1.worker.utils import AttentionGroup, allocate_kv_cache, customize_layer_config

        config = copy.copy(template.vllm_config)
        own = config.cache_config = copy.copy(config.cache_config)
        own.block_size, own.cache_dtype, own.get_resolved_kv_cache_layout = (
            block_size,
            "fp8_ds_mla",
            lambda: KVCacheLayout.BLHNC,
        )
        config.compilation_config = copy.copy(config.compilation_config)
        self.modules = config.compilation_config.static_forward_context = {}
        with set_current_vllm_config(config):
            self._make_layers(own)
            layers = {
                name: customize_layer_config(
                    module.get_attn_backend(), module.get_kv_cache_config(config), name
                )
                for name, module in self.modules.items()
            }
        plan = planning.get_kv_cache_config_from_groups(
            config, planning.get_kv_cache_groups(config, layers), BLOCKS
        )
        self.memory = torch.full((plan.kv_cache_tensors[0].size,), -1, dtype=torch.int8)
        tensors = allocate_kv_cache(plan, "cpu", KVCacheLayout.BLHNC, allocate=lambda _: self.memory)
        self.group_of = {
            name: n for n, group in enumerate(plan.kv_cache_groups) for name in group.layer_names
        }
        for name, module in self.modules.items():
            view = tensors[name]
            if layers[name].spec.tokens_per_state > 1:
                mapping = AttentionGroup(
                    module.get_attn_backend(), [name], layers[name].spec, 0, KERNEL_BLOCK
                )
                view = mapping.map_kv_cache_to_kernel_blocks(view)
                module.pages_apart = mapping.kernel_block_stride or 1
            module.kv_cache = view.squeeze(1)
        self.groups = cache_groups(config, plan, True)
        specs = layer_specs(config, plan, self.groups, tensors, False)
        described = (
            own
            for each in specs
            for own in cache_layers(each, self.groups[each.group], Platform(cuda=(9, 0)), BLOCKS)
        )
        self.cache = WorkerPools(described, self.groups)

    def _make_layers(self, cache_config):
        from vllm.models.deepseek_v4.attention import DeepseekV4Attention, DeepseekV4IndexerCache
        from vllm.models.deepseek_v4.compressor import CompressorStateCache
        from vllm.models.deepseek_v4.sparse_mla import DeepseekV4SparseMLABackend
        from vllm.v1.attention.backends.mla.sparse_swa import DeepseekV4SWACache

        for ratio in (4, 128):
            DeepseekV4SWACache(512, 128, torch.uint8, f"{ratio}.window", cache_config)
            CompressorStateCache(2048 if ratio == 4 else 1024, torch.float32, ratio, f"{ratio}.state")
            own = SimpleNamespace(compress_ratio=ratio, kv_cache_dtype="fp8_ds_mla", head_dim=512)
            own.get_kv_cache_config = partial(DeepseekV4Attention.get_kv_cache_config, own)
            own.get_attn_backend = lambda: DeepseekV4SparseMLABackend
            self.modules[f"{ratio}.compressed"] = own
        DeepseekV4IndexerCache(132, torch.uint8, "4.indexer", cache_config, 4)

    def allocate(self, tokens, ids):
        """Blocks that lie wholly behind a window are the null block."""
        self.tables = [
            [
                0 if (place + 1) * each.block_size <= tokens - (each.window or tokens) else next(ids)
                for place in range(-(-tokens // each.block_size))
            ]
            for each in self.groups
        ]
        return self.cache.tables(self.tables, tokens)

    def slots(self, name, tokens):
        """Returns the place in the layer's own view of each of its rows that is still read."""
        module, group, table = (
            self.modules[name],
            self.groups[self.group_of[name]],
            self.tables[self.group_of[name]],
        )
        ratio, page = 1 if group.window else module.compress_ratio, module.kv_cache.shape[1]
        rows = range(max(0, tokens - (group.window or tokens)), tokens // ratio)
        places = (divmod(row, group.block_size // ratio) for row in rows)
        return torch.tensor(
            [table[place] * getattr(module, "pages_apart", 1) * page + row for place, row in places],
            dtype=torch.int64,
        )

    def write(self, tokens):
        from vllm.models.deepseek_v4.common.ops.cache_utils import quantize_and_insert_k_cache
        from vllm.models.deepseek_v4.compressor import _SAVE_PARTIAL_STATES_KERNEL as save_states
        from vllm.v1.attention.ops.rocm_aiter_mla_sparse import indexer_k_quant_and_cache_triton

        for name, module in self.modules.items():
            cache, count = module.kv_cache, len(slots := self.slots(name, tokens))
            if count and name.endswith("indexer"):
                indexer_k_quant_and_cache_triton(
                    torch.randn(count, 128), cache, slots, 128, "ue8m0", cache_layout="NORMAL"
                )
            elif count and name.endswith("state"):
                width, ratio = cache.shape[2] // 2, int(name.split(".")[0])
                values = {each: torch.randn(count, width) for each in ("kv", "score")} | {
                    "ape": torch.zeros(ratio, width)
                }
                sizes = {"block_size": cache.shape[1], "state_width": width, "compress_ratio": ratio}
                save_states(
                    **values,
                    positions=torch.arange(count),
                    state_cache=cache,
                    slot_mapping=slots,
                    **sizes,
                    pdl_kwargs={},
                )
            elif count:
                quantize_and_insert_k_cache(torch.randn(count, 512).bfloat16(), cache, slots, cache.shape[1])

    def receive(self, other):
        blocks, theirs = (each.memory.view(BLOCKS, -1) for each in (self, other))
        for own, sent in zip(self.tables, other.tables, strict=True):
            blocks[own] = theirs[sent]


@pytest.mark.parametrize("block_size", [256, 512])
@pytest.mark.parametrize("tokens", [3, 131, 256, 390])
def test_a_clean_transfer_is_ok_and_damage_in_each_cache_is_caught(template, block_size, tokens):
    triton_interpreter.speed_up()
    torch.manual_seed(0)
    sender, receiver = Cache(template, block_size), Cache(template, block_size)
    assert sender.cache.summary()[1:] == ["only digested: nothing", "not covered: nothing"]
    sent, tables = (
        sender.allocate(tokens, iter(range(1, BLOCKS))),
        receiver.allocate(tokens, reversed(range(BLOCKS))),
    )
    sender.write(tokens)
    seal, agent = Sender(sender.cache.pools).seal("r", sent, tokens), Receiver(receiver.cache.pools)
    receiver.receive(sender)
    assert (seal.status, agent.verify("r", tables, tokens, [seal]).status) == ("ok", "ok")
    for name, module in receiver.modules.items():
        for slot in receiver.slots(name, tokens)[-1:].tolist():
            page, row = divmod(slot, module.kv_cache.shape[1])
            width = {584: 576, 132: 128}.get(
                module.kv_cache.shape[2], module.kv_cache.shape[2]
            )  # less its scales
            values = module.kv_cache[page].flatten()
            for kind, value in (
                ("digest_mismatch", 0 if values[row * width] else 1),
                ("non_finite", torch.nan if name.endswith("state") else 0x7F),
            ):
                values[row * width] = value
                verdict = agent.verify("r", tables, tokens, [seal])
                assert (verdict.kind, verdict.blame, verdict.layer) == (kind, "transit", name)
            receiver.receive(sender)
