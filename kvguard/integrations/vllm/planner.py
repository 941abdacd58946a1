"""The scheduler's side: from its decisions to the workers' orders, and from their seals to responses."""

import time
from array import array
from collections.abc import Iterable, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any

from kvguard.agents.checks import SEAL
from kvguard.integrations.vllm import envelope
from kvguard.integrations.vllm.facts import NULL_BLOCK, Group, Prompt, Server, Tables
from kvguard.integrations.vllm.messages import Expected, Orders, Prefilled, Results
from kvguard.integrations.vllm.settings import ConnectorSettings
from kvguard.integrations.vllm.shield import Shield
from kvguard.integrations.vllm.sweeper import Sweeper

if TYPE_CHECKING:
    from kvguard.integrations.vllm.internals import Blocks, Step

_NO_ORDERS = Orders()


class Planner:
    def __init__(
        self,
        blocks: "Blocks",
        groups: Sequence[Group],
        server: Server,
        settings: ConnectorSettings,
        shield: Shield,
    ) -> None:
        self._blocks, self._groups, self._enforces, self._shield = blocks, groups, settings.enforces, shield
        self._lease = float(server.extra_config.get("kv_lease_duration", 30))
        self._sweeper = Sweeper(blocks, groups, 0 if settings.sidecar else settings.sweep_bytes_per_second)
        self._has_sidecar = bool(settings.sidecar)
        self._orders, self._serials = Orders(), count()
        # By request.
        self._computed: dict[str, int] = {}  # tokens of its local prefix hit
        self._loaded: dict[str, int] = {}  # tokens that it has once its transfer is over
        self._prefilling: dict[str, tuple[Any, Prompt]] = {}
        self._serial: dict[str, int] = {}
        self._flagged: set[str] = set()
        # By serial. A response holds the very list, and is sent after the step's results have filled it.
        self._seals: dict[int, list[dict[str, Any]]] = {}
        self._answered: list[int] = []

    def matched(self, prompt: Prompt, computed: int) -> None:
        if prompt.params:
            self._computed[prompt.request_id] = computed

    def allocated(self, request: Any, prompt: Prompt, external: int) -> None:
        name, computed = prompt.request_id, self._computed.pop(prompt.request_id, 0)
        if prompt.params.get("do_remote_decode"):
            self._prefilling[name] = request, prompt
            self._seals.pop(self._serial.pop(name, -1), None)
        tables, hits = self._blocks.tables(name), self._blocks.prefix_hits(name)
        # Another connector may be about to load into them. After a transfer, vLLM calls this again.
        if external or name not in self._loaded:
            self._orders.refilled += (b for own, hit in zip(tables, hits, strict=True) for b in own[hit:])
        if external:
            tokens = self._loaded[name] = computed + external
            starts = [
                min(tokens, hit * group.block_size) for hit, group in zip(hits, self._groups, strict=True)
            ]
            self._orders.expected.append(
                Expected(name, tables, tokens, starts, _ids(prompt), envelope.envelope_in(prompt.params))
            )

    def plan(self, step: "Step") -> None:
        while self._answered:
            self._seals.pop(self._answered.pop(), None)
        for name, (request, prompt) in list(self._prefilling.items()):
            if step.completes_prompt(request):
                del self._prefilling[name]
                serial = self._serial[name] = next(self._serials)
                self._seals[serial] = []
                self._orders.prefilled.append(
                    Prefilled(name, serial, self._blocks.tables(name), prompt.tokens, _ids(prompt))
                )
        grown = step.grown
        for name, tables, computed in step.admitted:
            # After a transfer of the whole prompt, its last token is computed again.
            held = computed + (self._loaded.pop(name, None) == computed + 1)
            grown.append(
                [own[-(-held // g.block_size) :] for own, g in zip(tables, self._groups, strict=True)]
            )
        for group, own in enumerate(zip(*grown, strict=True)):
            if fresh := [b for blocks in own for b in blocks if b != NULL_BLOCK and b not in step.copied_to]:
                self._orders.fresh[group] = fresh
        self._orders.refilled += step.copied_to
        if step.computes:  # a sleeping engine can take an empty step, and its cache has no memory then
            self._orders.round = self._sweeper.next_round()

    def take_orders(self) -> Orders | None:
        if self._orders == _NO_ORDERS:
            return None
        orders, self._orders = self._orders, Orders()
        return orders

    def finished(self, name: str, tables: Tables, response: dict[str, Any] | None) -> None:
        """`response` is the stock connector's `kv_transfer_params`, if it keeps the blocks on offer."""
        if name in self._flagged:
            self._evict(name)
            self._flagged.remove(name)
        if self._has_sidecar:
            self._orders.released[name] = tables
        self._computed.pop(name, None)
        self._prefilling.pop(name, None)
        serial, loading = self._serial.pop(name, None), self._loaded.pop(name, None)
        offered = bool(response and response.get("do_remote_prefill"))
        if loading or (serial is not None and not offered):
            self._orders.dropped.append(name)
        if serial is not None:
            self._answered.append(serial)
        if response and offered:
            if serial is None:
                return self._shield.unchecked(SEAL, name, "internal_error")
            self._orders.offered[name] = tables
            response[envelope.KEY] = {"seals": self._seals[serial], "lease_ends": time.time() + self._lease}

    def heard(self, results: Results) -> None:
        for serial, entry in results.seals:
            self._seals.get(serial, []).append(entry)
        if self._enforces:
            self._blocks.evict(results.bad_blocks - {NULL_BLOCK})
        else:
            self._sweeper.pass_over(results.bad_blocks)

    def flagged(self, names: Iterable[str]) -> None:
        if self._enforces:
            self._flagged.update(filter(self._evict, names))

    def _evict(self, name: str) -> bool:
        """A shared prefix too, which may be the cause. False for a request that is gone."""
        blocks = {block for table in self._blocks.tables(name) for block in table}
        self._blocks.evict(blocks - {NULL_BLOCK})
        return bool(blocks)


def _ids(prompt: Prompt) -> "array[int] | None":
    return None if prompt.token_ids is None else array("q", prompt.token_ids)
