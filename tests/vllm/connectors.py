"""A connector that kvguard has never heard of. It loads within the step, and keeps blocks in a dictionary."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata

from tests.vllm.servers import BLOCK

entries = {}  # by block hash. A block whose entry is None fails to load.
misses = []  # the requests for which it finds nothing


@dataclass
class Copies(KVConnectorMetadata):
    loads: list = field(default_factory=list)  # pairs of hash and block
    saves: list = field(default_factory=list)


class UnheardOfConnector(KVConnectorBase_V1):
    overwrites_hits = False

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self._copies, self._requests, self._hit, self._errors = Copies(), {}, 0, set()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        self._hit = stop = num_computed_tokens // BLOCK
        if request.request_id in misses:
            return 0, False
        while stop < (request.num_tokens - 1) // BLOCK and request.block_hashes[stop] in entries:
            stop += 1
        return (stop - self._hit) * BLOCK, False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        self._requests[request.request_id] = request
        pairs = list(zip(request.block_hashes, blocks.get_block_ids()[0], strict=False))
        first = 0 if self.overwrites_hits and num_external_tokens else self._hit
        self._copies.loads += pairs[first : self._hit + num_external_tokens // BLOCK]

    def build_connector_meta(self, scheduler_output):
        for request_id, count in scheduler_output.num_scheduled_tokens.items():
            request, (table,) = self._requests[request_id], self._kv_cache_manager.get_block_ids(request_id)
            full = table[: (request.num_computed_tokens + count) // BLOCK]
            self._copies.saves += zip(request.block_hashes, full, strict=False)
        copies, self._copies = self._copies, Copies()
        return copies

    def request_finished(self, request, block_ids):
        self._requests.pop(request.request_id, None)
        return False, None

    def register_kv_caches(self, kv_caches):
        self._layers = list(kv_caches.values())

    def start_load_kv(self, forward_context, **options):
        for key, block in self._connector_metadata.loads:
            if entries[key] is None:
                self._errors.add(block)
            for layer, saved in zip(self._layers, entries[key] or (), strict=False):
                layer[block] = saved

    def wait_for_save(self):
        for key, block in self._connector_metadata.saves:
            if key not in entries:
                entries[key] = [layer[block].clone() for layer in self._layers]

    def get_block_ids_with_load_errors(self):
        errors, self._errors = self._errors, set()
        return errors

    def wait_for_layer_load(self, layer_name):
        """All layers came with `start_load_kv`."""

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **options):
        """All layers go with `wait_for_save`."""
