"""Implements the demo's workers. Apart from `inject`, this is how an engine uses kvguard."""

from base64 import b64decode, b64encode
from typing import Any

from kvguard.agents import Auditor, Receiver, Seal, Sender, Verdict, Watch
from kvguard.demo import inject
from kvguard.demo.model import BLOCK_SIZE, NEW_TOKENS, NUM_BLOCKS, PagedModel
from kvguard.demo.scenarios import PROMPT
from kvguard.sidecar.client import SidecarClient
from kvguard.transport import TransferError, Transport

_AUDITED_BLOCK = 2  # a server draws one at random


def _scattered_blocks(tokens: int, first: int, step: int) -> list[int]:
    """Returns block ids that are out of order, as an allocator gives them."""
    return [(first + step * place) % NUM_BLOCKS for place in range(-(-tokens // BLOCK_SIZE))]


def _told(verdict: Verdict) -> dict[str, Any]:
    names = "status", "blame", "kind", "layer", "token", "head", "bad_blocks", "detail"
    return {name: getattr(verdict, name) for name in names}


class _Worker:
    def __init__(self, model: str, kv_dtype: str) -> None:
        self._model = PagedModel(model, kv_dtype)
        self._transport = Transport(self._model.pool)

    def metadata(self) -> dict[str, Any]:
        return self._transport.metadata()

    def connect(self, metadata: dict[str, Any]) -> None:
        self._peer = self._transport.connect(metadata)

    def _transfer(self, fault: str, offer: dict[str, Any], blocks: list[int]) -> None:
        route = inject.route(fault, offer["blocks"], blocks[: len(offer["blocks"])])
        self._transport.read(self._peer, *route, timeout=30).wait()
        inject.on_arrival(self._model, fault, blocks)


class PrefillWorker(_Worker):
    def __init__(self, model: str, kv_dtype: str) -> None:
        super().__init__(model, kv_dtype)
        self._sender = Sender(self._model.pool, model=model[-256:], kv_scales=self._model.scales)

    def offer(self, request_id: str, fault: str) -> dict[str, Any]:
        ids = self._model.encode(PROMPT)[:-1]  # the decode worker computes the last token itself
        blocks = _scattered_blocks(len(ids), first=7, step=5)
        self._model.pool.zero(blocks)
        with inject.forward_pass(self._model, fault):
            self._model.prefill(ids, blocks)
        inject.before_seal(self._model, fault, blocks)
        seal = self._sender.seal(request_id, blocks, len(ids), token_ids=ids)
        return {"blocks": blocks, "seal": b64encode(seal.to_bytes()).decode()}


class DecodeWorker(_Worker):
    def __init__(self, model: str, kv_dtype: str) -> None:
        super().__init__(model, kv_dtype)
        pool, scales = self._model.pool, self._model.scales
        self._receiver = Receiver(pool, policy="recompute", model=model[-256:], kv_scales=scales)
        self._watch = Watch(pool, zero=True)
        self._auditor = Auditor(pool, policy="recompute")

    def answer(self, request_id: str, fault: str, offer: dict[str, Any]) -> dict[str, Any]:
        model, ids = self._model, self._model.encode(PROMPT)
        blocks = _scattered_blocks(len(ids) + NEW_TOKENS, first=2, step=3)
        inject.stale_blocks(model, fault, blocks)
        with model.cache_restored():
            self._pull(request_id, fault, offer, blocks)
            inject.late_write(model, fault, blocks)
            unguarded = model.generate(ids, blocks)

        verdicts = [self._watch.recycled(blocks, request_id)]
        self._pull(request_id, fault, offer, blocks)
        seal = Seal.from_bytes(b64decode(offer["seal"]))
        verdicts.append(self._receiver.verify(request_id, blocks, len(ids) - 1, [seal], token_ids=ids))
        if verdicts[-1].status != "corrupt":
            inject.late_write(model, fault, blocks)
            verdicts.append(self._receiver.recheck(request_id, verdicts[-1]))
        bad_blocks = verdicts[-1].bad_blocks
        if verdicts[-1].status != "corrupt":
            verdicts.append(self._audit(request_id, ids, blocks, seal))
            bad_blocks = blocks  # one block was sampled, and any other may be wrong too
        if verdicts[-1].action == "recompute":
            model.pool.zero(bad_blocks)
            model.prefill(ids[:-1], blocks, only=bad_blocks)

        verdict = next((each for each in verdicts if each.status != "ok"), verdicts[-1])
        own = {"unguarded_text": unguarded, "text": model.generate(ids, blocks), "checks": 1 + len(verdicts)}
        return {**_told(verdict), **own}

    def _audit(self, request_id: str, ids: list[int], blocks: list[int], seal: Seal) -> Verdict:
        start, stop = _AUDITED_BLOCK * BLOCK_SIZE, (_AUDITED_BLOCK + 1) * BLOCK_SIZE
        saved = self._auditor.save(
            request_id, blocks, stop, start_token=start, token_ids=ids, sender=seal.sender
        )
        self._model.prefill(ids[:stop], blocks, only=[blocks[_AUDITED_BLOCK]])
        return self._auditor.compare(saved)

    def _pull(self, request_id: str, fault: str, offer: dict[str, Any], blocks: list[int]) -> None:
        try:
            self._transfer(fault, offer, blocks)
        except TransferError as error:
            verdict = self._receiver.abandon(request_id, error.reason, str(error))
            raise OSError(f"the transfer is {verdict.status} ({verdict.reason}): {verdict.detail}") from None


class SidecarWorker(_Worker):
    """Prefills or decodes, and leaves the reading to its sidecar."""

    def __init__(self, model: str, kv_dtype: str, sidecar: str) -> None:
        super().__init__(model, kv_dtype)
        self._client = SidecarClient(self._model.pool, sidecar)

    def offer(self, request_id: str, fault: str) -> dict[str, Any]:
        ids = self._model.encode(PROMPT)[:-1]
        blocks = self._allocate(_scattered_blocks(len(ids), first=7, step=5))
        with inject.forward_pass(self._model, fault):
            self._model.prefill(ids, blocks)
        return {"blocks": blocks, "ticket": self._client.offered(request_id, blocks, len(ids), token_ids=ids)}

    def answer(self, request_id: str, fault: str, offer: dict[str, Any]) -> dict[str, Any]:
        ids = self._model.encode(PROMPT)
        blocks = self._allocate(_scattered_blocks(len(ids) + NEW_TOKENS, first=2, step=3))
        inject.stale_blocks(self._model, fault, blocks)
        self._transfer(fault, offer, blocks)
        pending = self._client.received(request_id, blocks, len(ids) - 1, [offer["ticket"]], token_ids=ids)
        text = unguarded = self._model.generate(ids, blocks)  # while the sidecar reads
        if (verdict := pending.result()).status == "corrupt":
            self._model.prefill(ids[:-1], self._allocate(blocks))
            text = self._model.generate(ids, blocks)
        # A mismatch has the sender look at its own copy again.
        checks = 2 + (verdict.blame == "transit")
        return {**_told(verdict), "unguarded_text": unguarded, "text": text, "checks": checks}

    def _allocate(self, blocks: list[int]) -> list[int]:
        self._client.recycled(blocks)
        for layer in self._model.cache:
            for block in blocks:
                layer[block].zero_()
        return blocks
