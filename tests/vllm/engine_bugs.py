"""Small bugs in vLLM's own bookkeeping, below kvguard's hooks. Each gives wrong text, and damages no byte."""

from contextlib import contextmanager

from vllm.v1.core import kv_cache_utils
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheManager

from tests.wrapping import around


def keys_collide():
    """A block's hash leaves out its first token."""

    def hash_the_rest(stock, hasher, parent, token_ids, *rest):
        return stock(hasher, parent, token_ids[1:], *rest)

    return around(kv_cache_utils, "hash_block_tokens", hash_the_rest)


def keys_know_only_the_place():
    """A block's hash leaves out all of its tokens, and keeps the salt."""

    def hash_no_tokens(stock, hasher, parent, token_ids, *rest):
        return stock(hasher, parent, (), *rest)

    return around(kv_cache_utils, "hash_block_tokens", hash_no_tokens)


@contextmanager
def a_mixed_batch_is_wrong(mlp):
    from vllm.forward_context import get_forward_context

    def lose_output(_, __, output):
        attention = next(iter(get_forward_context().attn_metadata.values()))
        return 0 * output if len(attention.seq_lens) > 1 else output

    with mlp.register_forward_hook(lose_output):
        yield


def keys_leave_out_the_extras():
    """A block's hash leaves out the salt, the adapter and the media."""
    return around(kv_cache_utils, "hash_block_tokens", lambda stock, *arguments: stock(*arguments[:3], None))


def eviction_leaves_its_entry():
    """The prefix cache goes on listing a block that has been given to another request."""

    def only_reset(stock, pool, block):
        block.reset_hash()
        return False

    return around(BlockPool, "_maybe_evict_cached_block", only_reset)


def the_last_token_is_cached():
    """A finished request caches the token that it has only sampled."""

    def cache_first(stock, manager, request):
        manager.cache_blocks(request, request.num_tokens)
        stock(manager, request)

    return around(KVCacheManager, "free", cache_first)


def a_block_is_given_twice():
    """Once, the pool gives a new request the first block of one that is running."""
    given = []

    def with_a_used_one(stock, pool, count):
        blocks = stock(pool, count)
        if count > 1 and len(given) == 1 and given[0].ref_cnt and given[0] not in blocks:
            pool.free_blocks([blocks.pop()])
            pool.touch(given)
            blocks += given
            given.append(None)
        elif count > 1 and not given:
            given.append(blocks[0])
        return blocks

    return around(BlockPool, "get_new_blocks", with_a_used_one)


def the_null_block_is_a_state():
    """A hit has the null block in the place of each recurrent state."""

    def with_null_states(stock, manager, *arguments, **options):
        blocks, *rest = stock(manager, *arguments, **options)
        kinds = [type(own).__name__ for own in manager.coordinator.single_type_managers]
        null = manager.block_pool.null_block
        tables = zip(kinds, blocks.blocks, strict=True)
        changed = tuple([null] * len(own) if "Mamba" in kind else own for kind, own in tables)
        return manager.create_kv_cache_blocks(changed), *rest

    return around(KVCacheManager, "get_computed_blocks", with_null_states)


def a_state_is_of_another_hit():
    """A hit has the recurrent state that the first hit had, whatever tokens that was for."""
    states = {}

    def with_old_states(stock, manager, *arguments, **options):
        blocks, *rest = stock(manager, *arguments, **options)
        changed = []
        for own, table in zip(manager.coordinator.single_type_managers, blocks.blocks, strict=True):
            is_state = table and "Mamba" in type(own).__name__
            changed.append([*table[:-1], states.setdefault(own, table[-1])] if is_state else table)
        return manager.create_kv_cache_blocks(tuple(changed)), *rest

    return around(KVCacheManager, "get_computed_blocks", with_old_states)


def a_state_is_seeded_from_another_block():
    """The worker takes a hit's state from the wrong column of its table. The cached block is intact."""
    from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

    def one_column_later(stock, state, index, request):
        stock(state, index, request)
        state._mamba_state_idx_gpu[index] += bool(request.num_computed_tokens)

    return around(MambaHybridModelState, "add_request", one_column_later)


def a_part_is_left_behind():
    """The host tier restores all layers but the last."""
    from tests.vllm.on_cpu import CopyWorker

    def load(stock, worker, *arguments, **options):
        last = worker._caches.tensors[-1].tensor
        before = last.clone()
        answer = stock(worker, *arguments, **options)
        last.copy_(before)
        return answer

    return around(CopyWorker, "submit_load", load)


def a_checkpoint_is_skipped():
    """The worker saves no state in the middle of a prompt, and the block is cached all the same."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    def without_checkpoints(stock, runner, step, *arguments, **options):
        step.mamba_prefill_checkpoints = None
        return stock(runner, step, *arguments, **options)

    return around(GPUModelRunner, "execute_model", without_checkpoints)


def _with_states_at(method, argument, address):
    """Sends the copies of the first cache group, which has the states, to another block."""
    from tests.vllm.on_cpu import CopyWorker

    def submit(stock, worker, *arguments, **options):
        device, refs = arguments[argument], worker._caches.group_data_refs[0]
        tensors = [worker._caches.tensors[ref.tensor_idx].tensor for ref in refs]
        bases = [address(tensor) for tensor in tensors for _ in range(device.group_block_counts[0])]
        device.ptrs[: len(bases)] = bases
        return stock(worker, *arguments, **options)

    return around(CopyWorker, method, submit)


def a_store_publishes_the_null_block():
    """The host tier takes block 0 for each recurrent state."""
    return _with_states_at("submit_store", 1, lambda tensor: tensor[0].data_ptr())


def a_store_restores_no_state():
    """A load brings attention up to the hit's end, and no recurrent state."""
    return _with_states_at("submit_load", 2, lambda tensor: tensor[-1].data_ptr())
