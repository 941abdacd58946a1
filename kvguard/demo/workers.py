"""The demo's prefill and decode workers. Apart from `damage`, this is how an engine uses kvguard."""

from base64 import b64decode, b64encode
from typing import Any

from kvguard.agents import Receiver, Seal, Sender, Watch
from kvguard.demo import damage
from kvguard.demo.model import BLOCK_SIZE, NEW_TOKENS, NUM_BLOCKS, PagedModel
from kvguard.demo.scenes import PROMPT
from kvguard.transport import TransferError, Transport


def scattered(tokens: int, first: int, step: int) -> list[int]:
    """Blocks, as an allocator gives them."""
    return [(first + step * place) % NUM_BLOCKS for place in range(-(-tokens // BLOCK_SIZE))]


class Prefill:
    def __init__(self, model: str, kv_dtype: str) -> None:
        self._model = PagedModel(model, kv_dtype)
        self._sender = Sender(self._model.pool, model=model[-256:], kv_scales=self._model.scales)
        self._transport = Transport(self._model.pool)

    def metadata(self) -> dict[str, Any]:
        return self._transport.metadata()

    def offer(self, request_id: str, fault: str) -> dict[str, Any]:
        ids = self._model.encode(PROMPT)[:-1]  # the decode worker computes the last token itself
        blocks = scattered(len(ids), first=7, step=5)
        self._model.pool.zero(blocks)
        with damage.forward_pass(self._model, fault):
            self._model.prefill(ids, blocks)
        seal = self._sender.seal(request_id, blocks, len(ids), token_ids=ids)
        return {"blocks": blocks, "seal": b64encode(seal.to_bytes()).decode()}


class Decode:
    def __init__(self, model: str, kv_dtype: str) -> None:
        self._model = PagedModel(model, kv_dtype)
        self._receiver = Receiver(
            self._model.pool, policy="recompute", model=model[-256:], kv_scales=self._model.scales
        )
        self._watch = Watch(self._model.pool, zero=True)
        self._transport = Transport(self._model.pool)

    def connect(self, metadata: dict[str, Any]) -> None:
        self._peer = self._transport.connect(metadata)

    def answer(self, request_id: str, fault: str, offer: dict[str, Any]) -> dict[str, Any]:
        model, ids = self._model, self._model.encode(PROMPT)
        blocks = scattered(len(ids) + NEW_TOKENS, first=2, step=3)
        damage.last_owner(model, fault, blocks)
        with model.undone():
            self._pull(request_id, fault, offer, blocks)
            damage.while_waiting(model, fault, blocks)
            unguarded = model.generate(ids, blocks)

        verdicts = [self._watch.recycled(blocks, request_id)]
        self._pull(request_id, fault, offer, blocks)
        seal = Seal.from_bytes(b64decode(offer["seal"]))
        verdicts.append(self._receiver.verify(request_id, blocks, len(ids) - 1, [seal], token_ids=ids))
        if verdicts[-1].status != "corrupt":
            damage.while_waiting(model, fault, blocks)
            verdicts.append(self._receiver.recheck(request_id, verdicts[-1]))
        if verdicts[-1].action == "recompute":
            model.pool.zero(verdicts[-1].bad_blocks)
            model.prefill(ids[:-1], blocks, only=verdicts[-1].bad_blocks)

        verdict = next((each for each in verdicts if each.status != "ok"), verdicts[-1])
        told = ("status", "blame", "kind", "layer", "token", "head", "bad_blocks", "detail")
        own = {"unguarded_text": unguarded, "text": model.generate(ids, blocks), "checks": 1 + len(verdicts)}
        return {**{name: getattr(verdict, name) for name in told}, **own}

    def _pull(self, request_id: str, fault: str, offer: dict[str, Any], blocks: list[int]) -> None:
        try:
            route = damage.route(fault, offer["blocks"], blocks[: len(offer["blocks"])])
            self._transport.read(self._peer, *route, timeout=30).wait()
        except TransferError as error:
            verdict = self._receiver.abandon(request_id, error.reason, str(error))
            raise OSError(f"the transfer is {verdict.status} ({verdict.reason}): {verdict.detail}") from None
        damage.arrival(self._model, fault, blocks)
