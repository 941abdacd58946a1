"""vLLM's scheduler and NIXL connector over a model that takes no time: stock, guarded, or with a checksum."""

import pickle
from collections import defaultdict
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import torch
from vllm.distributed.kv_transfer.kv_checksum import kernels, worker

from benchmarks.host.no_device import no_device, untouched
from kvguard.integrations.common.forward import ForwardGuard
from kvguard.integrations.vllm.worker import _execute_model
from tests.vllm import rig
from tests.vllm.servers import guarded, stock
from tests.wrapping import wrap


class Stock(rig.Engine):
    """Its transfers move one block of one layer, since a real one takes no time of the host either."""

    def __init__(self, template, role, blocks):
        cache = template.scheduler.kv_cache_config
        scheduler = SimpleNamespace(kv_cache_config=replace(cache, num_blocks=blocks))
        with no_device():
            super().__init__(
                SimpleNamespace(**vars(template) | {"scheduler": scheduler}), self._transfer(role)
            )
        wrap(self.worker.connector_worker.nixl_wrapper, "make_prepped_xfer", _first_descriptor)

    def _transfer(self, role):
        return stock(role)

    def _new_cache(self, layers, like):
        """An MLA layer keeps its cache without the axis of heads, which a connector is given."""
        return untouched((layers, self.num_blocks, 1, *like.shape[-2:]), like.dtype)

    def _forward(self, name, count):
        request = self.scheduler.requests[name]
        return [1] if request.num_computed_tokens >= request.num_tokens else []


class Guarded(Stock):
    """It has the default settings but for the sweep, which would count for more in a slower run."""

    def __init__(self, template, role, blocks):
        super().__init__(template, role, blocks)
        rank = self.worker.kvguard.rank
        self._sampler = _Sampler(self.config.scheduler_config.max_num_seqs)
        self._forward_guard = rank.forward = ForwardGuard(self._sampler, rank.settings)
        self._forward_guard.model_loaded()
        self._forward_guard.warmed_up()

    def _transfer(self, role):
        return guarded(role, "recompute", kvguard={"required": True, "sweep_bytes_per_second": 0})

    def _execute(self, step):
        output = _execute_model(self._forward_guard, self._sampler, partial(self._sample, step), step)
        return output.get_output() if hasattr(output, "get_output") else output

    def _sample(self, step):
        output = super()._execute(step)
        if output.req_ids:
            self._sampler.sample(output.req_ids)
        return output


class Checksummed(Stock):
    """It calls vLLM's own checksum where vLLM's runner does. Its kernel's launch is left out, as ours are."""

    def __init__(self, template, role, blocks):
        kernels._layers_checksum_kernel = defaultdict(lambda: _nothing)
        torch.accelerator.current_stream = torch.Tensor.record_stream = _nothing
        worker.PIN_MEMORY = False
        super().__init__(template, role, blocks)
        layers = self.config.compilation_config.static_forward_context
        tensors = dict(zip(layers, self.cache, strict=True))
        self._checksums = worker.KVChecksumWorker(self.scheduler.kv_cache_config, tensors, 0, 1, 0, 1)
        self.checked = 0

    def _transfer(self, role):
        return stock(role) | {"enable_kv_checksum": True}

    def _execute(self, step):
        self._checksums.bind(_as_sent(step.kv_checksum_scheduled))
        output = super()._execute(step)
        transfers = output.kv_connector_output
        results = SimpleNamespace(
            finished_recving=transfers.finished_recving,
            failed_recving=transfers.failed_recving,
            kv_checksums={},
        )
        if pending := self._checksums.post_forward(results, step.finished_req_ids):
            transfers.kv_checksums = [_as_sent(pending.enqueue_async_cpu_copy())]
            self.checked += 1
        return output


class _Sampler:
    """Stands for the model runner under the logits guard."""

    device = torch.device("cpu")
    dtype = torch.float32
    has_logits = True
    shards_sampling = False

    def __init__(self, max_requests):
        self.max_requests = max_requests
        self._rows = cache(lambda count: (torch.ones(count, 1, dtype=torch.int64), torch.zeros(count, 2)))

    def not_covered(self, check):
        return None

    def wrap_samplers(self, around):
        self._around = around
        return True

    def first_ids(self, sampler_output):
        return sampler_output[:, :1]

    def batch(self, step):
        raise NotImplementedError("only the token flags ask for this, and they are off by default")

    def sample(self, request_ids):
        ids, logits = self._rows(len(request_ids))
        self._around(lambda: ids, logits, request_ids, None)


def _first_descriptor(original, kind, local, local_ids, remote, remote_ids, **options):
    return original(kind, local, local_ids[:1], remote, remote_ids[:1], **options)


def _as_sent(message):
    return message and pickle.loads(pickle.dumps(message))


def _nothing(*arguments, **options):
    return None
