"""The demo's workers beside sidecars. Apart from `damage`, this is how an engine uses the client."""

from typing import Any

from kvguard.demo import damage
from kvguard.demo.model import NEW_TOKENS, PagedModel
from kvguard.demo.scenes import PROMPT
from kvguard.demo.workers import scattered
from kvguard.sidecar.client import SidecarClient
from kvguard.transport import Transport


class Observed:
    def __init__(self, model: str, kv_dtype: str, sidecar: str) -> None:
        self._model = PagedModel(model, kv_dtype)
        self._client, self._transport = SidecarClient(self._model.pool, sidecar), Transport(self._model.pool)

    def metadata(self) -> dict[str, Any]:
        return self._transport.metadata()

    def connect(self, metadata: dict[str, Any]) -> None:
        self._peer = self._transport.connect(metadata)

    def offer(self, request_id: str, fault: str) -> dict[str, Any]:
        ids = self._model.encode(PROMPT)[:-1]
        blocks = self._allocated(scattered(len(ids), first=7, step=5))
        with damage.forward_pass(self._model, fault):
            self._model.prefill(ids, blocks)
        return {"blocks": blocks, "ticket": self._client.offered(request_id, blocks, len(ids), token_ids=ids)}

    def answer(self, request_id: str, fault: str, offer: dict[str, Any]) -> dict[str, Any]:
        ids = self._model.encode(PROMPT)
        blocks = self._allocated(scattered(len(ids) + NEW_TOKENS, first=2, step=3))
        damage.last_owner(self._model, fault, blocks)
        route = damage.route(fault, offer["blocks"], blocks[: len(offer["blocks"])])
        self._transport.read(self._peer, *route).wait()
        damage.arrival(self._model, fault, blocks)
        self._client.received(request_id, blocks, len(ids) - 1, [offer["ticket"]], token_ids=ids)
        text = self._model.generate(ids, blocks)  # while the sidecar reads
        self._client.released(request_id, blocks)
        return {"unguarded_text": text, "text": text, "checks": 2}

    def _allocated(self, blocks: list[int]) -> list[int]:
        self._client.recycled(blocks)
        for layer in self._model.cache:
            for block in blocks:
                layer[block].zero_()
        return blocks
