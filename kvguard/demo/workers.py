"""The demo's prefill and decode workers. Apart from `damage`, this is how an engine uses kvguard."""

from base64 import b64decode, b64encode
from typing import Any

from kvguard.agents import Receiver, Seal, Sender, Watch
from kvguard.demo import damage
from kvguard.demo.model import BLOCK_SIZE, NEW_TOKENS, NUM_BLOCKS, PagedModel
from kvguard.demo.scenes import OTHER_USERS_PROMPT, PROMPT
from kvguard.transport import TransferError, Transport


def _blocks(tokens: int, first: int, step: int) -> list[int]:
    """Scattered, as an allocator's are."""
    return [(first + step * place) % NUM_BLOCKS for place in range(-(-tokens // BLOCK_SIZE))]


class Prefill:
    def __init__(self, model: str, kv_dtype: str) -> None:
        self._model = PagedModel(model, kv_dtype)
        self._sender = Sender(self._model.pool, model=model[-256:])
        self._transport = Transport(self._model.pool)

    def metadata(self) -> dict[str, Any]:
        return self._transport.metadata()

    def offer(self, request_id: str, fault: str) -> dict[str, Any]:
        ids = self._model.encode(PROMPT)[:-1]  # the decode worker computes the last token itself
        blocks = _blocks(len(ids), first=7, step=5)
        with damage.forward_pass(self._model, fault):
            self._model.prefill(ids, blocks)
        seal = self._sender.seal(request_id, blocks, len(ids), token_ids=ids)
        return {"blocks": blocks, "seal": b64encode(seal.to_bytes()).decode()}


class Decode:
    def __init__(self, model: str, kv_dtype: str) -> None:
        self._model = PagedModel(model, kv_dtype)
        self._receiver = Receiver(self._model.pool, policy="recompute", model=model[-256:])
        self._watch = Watch(self._model.pool, zero=True)
        self._transport = Transport(self._model.pool)

    def connect(self, metadata: dict[str, Any]) -> None:
        self._peer = self._transport.connect(metadata)

    def answer(self, request_id: str, fault: str, offer: dict[str, Any]) -> dict[str, Any]:
        model, ids = self._model, self._model.encode(PROMPT)
        tokens, blocks = len(ids) - 1, _blocks(len(ids) + NEW_TOKENS, first=2, step=3)
        if fault == "short_transfer":
            model.prefill(model.encode(OTHER_USERS_PROMPT), blocks)
        zeroed = self._watch.recycled(blocks, request_id).bad_blocks

        try:
            route = damage.route(fault, offer["blocks"], blocks[: len(offer["blocks"])])
            self._transport.read(self._peer, *route, timeout=30).wait()
        except TransferError as error:
            verdict = self._receiver.abandon(request_id, error.reason, str(error))
            raise OSError(f"the transfer is {verdict.status} ({verdict.reason}): {verdict.detail}") from None
        damage.arrival(model, fault, blocks)
        seal = Seal.from_bytes(b64decode(offer["seal"]))
        verdict = self._receiver.verify(request_id, blocks, tokens, [seal], token_ids=ids)

        text = unguarded = model.generate(ids, blocks)
        if verdict.action == "recompute":
            model.pool.zero(verdict.bad_blocks)
            model.prefill(ids[:-1], blocks, only=verdict.bad_blocks)
            text = model.generate(ids, blocks)
        told = ("status", "blame", "kind", "layer", "token", "head", "bad_blocks", "detail")
        own = {"unguarded_text": unguarded, "text": text, "zeroed_blocks": zeroed}
        return {**{name: getattr(verdict, name) for name in told}, **own}
