"""The worker's end. It reads no KV, and no call waits for the sidecar."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any

import torch
from pydantic import ValidationError

from kvguard.agents.agent import Blocks, Pools, Starts, checked_pools
from kvguard.agents.meaning import Meaning, Scales
from kvguard.events import Identity, Settings
from kvguard.events.record import first_problem, label_of
from kvguard.events.settings import collector_endpoints
from kvguard.layout.ids import whole_numbers
from kvguard.sidecar.courier import Courier
from kvguard.sidecar.notices import VERSION, Hello, Pool
from kvguard.sidecar.options import Options
from kvguard.transport.memory import Registered, place_of


class SidecarClient:
    """Registers the pools with NIXL for the sidecar to read. It takes `blocks` as an agent does."""

    def __init__(
        self,
        pool: Pools,
        endpoint: str = Options.notices,
        *,
        model: str | None = None,
        kv_scales: Scales | None = None,
        not_covered: str | None = None,
        identity: Identity | None = None,
    ) -> None:
        pools, self._several = checked_pools(pool), isinstance(pool, list | tuple)
        if any(each.layout.is_state for each in pools):
            raise ValueError("decoding overwrites a state before a sidecar reads it: name it in not_covered")
        if len(endpoints := collector_endpoints(endpoint)) != 1:
            raise ValueError(f"{endpoint!r} is not the address of one sidecar")
        Meaning([each.layout for each in pools], model, kv_scales)
        # The sidecar reads this after the blocks, to learn which notices it must see before it trusts them.
        counter = torch.zeros(1, dtype=torch.int64, device="cpu").untyped_storage()
        memory = Registered([counter, *(buffer for each in pools for buffer in each.buffers)])
        self._kept = [memory, counter]
        own = {"version": VERSION, "sequence": 0, "agent": identity or Settings.from_environment().identity}
        own |= {"nixl_name": memory.name, "nixl": memory.metadata, "counter": counter.data_ptr()}
        scales = kv_scales and {
            name: torch.as_tensor(each).flatten().tolist() for name, each in kv_scales.items()
        }
        own |= {"pools": list(map(_described, pools)), "model": model, "kv_scales": scales}
        try:
            hello = Hello.model_validate({**own, "not_covered": not_covered}).model_dump_json().encode()
        except ValidationError as error:
            raise ValueError(f"a sidecar cannot take these pools: {first_problem(error)}") from None
        self._courier, self._serials = Courier(endpoints[0], hello, counter.data_ptr()), count()

    @property
    def has_met_sidecar(self) -> bool:
        """Until it has, a ticket cannot say where its seal is."""
        return bool(self._courier.address)

    def ticket(self) -> str:
        """For an engine that must answer the router before it can call `offered`."""
        return f"{self._courier.address}/{self._courier.boot}-{next(self._serials)}"

    def offered(
        self,
        request_id: str,
        blocks: Blocks,
        num_tokens: int,
        *,
        token_ids: Sequence[int] | None = None,
        ticket: str | None = None,
    ) -> str:
        """Once the device has finished the last write to these tokens. Send the ticket with the request."""
        ticket = ticket or self.ticket()
        own = {"type": "offered", "num_tokens": num_tokens, "key": ticket.rpartition("/")[2]}
        self._tell_of(request_id, blocks, own, token_ids)
        return ticket

    def received(
        self,
        request_id: str,
        blocks: Blocks,
        num_tokens: int,
        tickets: Iterable[str] = (),
        *,
        start_token: Starts = 0,
        token_ids: Sequence[int] | None = None,
        lease_over: bool = False,
    ) -> None:
        """After the transfer. `num_tokens` must leave out any token that this side computes again."""
        if isinstance(tickets, str):
            raise ValueError("tickets must be a list, with one from each sending rank")
        own = {"type": "received", "num_tokens": num_tokens, "tickets": [*map(label_of, tickets)]}
        own["start_token"], own["lease_over"] = start_token, lease_over
        self._tell_of(request_id, blocks, own, token_ids)

    def recycled(self, blocks: Iterable[int]) -> None:
        """Before a new owner's first write. The ids count in every pool."""
        self._courier.post({"type": "recycled", "blocks": blocks})

    def released(self, request_id: str, blocks: Blocks) -> None:
        """The request is over, and the next owner of its blocks will find what they hold now."""
        self._tell_of(request_id, blocks, {"type": "released"})

    def close(self) -> None:
        self._courier.close()
        del self._kept[:-1]  # which ends the registration. A late call still counts itself.

    def _tell_of(
        self, request_id: str, blocks: Blocks, notice: dict[str, Any], token_ids: Sequence[int] | None = None
    ) -> None:
        notice["request_id"], notice["blocks"] = label_of(request_id), blocks if self._several else (blocks,)
        if token_ids is not None and getattr(token_ids, "typecode", "") != "q":
            token_ids = whole_numbers(token_ids, "token_ids")
        self._courier.post(notice, token_ids or b"")


def _described(pool: Any) -> Mapping[str, Any]:
    memory, device = place_of(pool.buffers[0])
    buffers = [(buffer.data_ptr(), buffer.nbytes()) for buffer in pool.buffers]
    return {**Pool.keys_of(pool.layout), "memory": memory, "device": device, "buffers": buffers}
