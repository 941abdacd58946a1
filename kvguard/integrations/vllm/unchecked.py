"""Keeps a request from finishing while a sidecar checks the KV that it began with.

Its last output and its blocks are held until then. So are all its outputs if its client would not see them
yet anyway, or if vLLM's front end could end it by a stop string. While none has left, it can begin again.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

from vllm.sampling_params import RequestOutputKind
from vllm.v1.request import RequestStatus

from kvguard.integrations.vllm.outputs import ByClient, Output, add_outputs, take_outputs


@dataclass(eq=False)
class Unchecked:
    request: Any  # vLLM's own object
    step: int  # the latest in which it began with KV that it had not computed
    checked_outputs: int  # tokens that it had generated before the first such step
    has_sent: bool  # a token has left
    is_left_to_peer: bool = False  # which gets the verdict with the seal
    begins_again: bool = False
    has_failed: bool = False
    earlier_blocks: set[int] = field(default_factory=set)  # that it lost when it was preempted
    outputs: list[Output] = field(default_factory=list)
    free: Callable[[], object] | None = None  # gives its blocks back, once vLLM has asked for that

    @property
    def has_tokens(self) -> bool:
        return bool(self.request.num_output_tokens > self.checked_outputs or self.request.is_finished())

    @property
    def is_aborted(self) -> bool:
        return bool(self.request.status == RequestStatus.FINISHED_ABORTED and not self.begins_again)

    @property
    def can_begin_again(self) -> bool:
        """vLLM keeps too little of some inputs to make the request anew, and a peer may be waiting."""
        request = self.request
        if (request.kv_transfer_params or {}).get("do_remote_decode"):
            return False
        has_more = request.mm_features or request.prompt_embeds is not None or request.resumable
        return not (self.has_sent or has_more or request.structured_output_request)

    def holds(self, output: Any) -> bool:
        if self.is_left_to_peer:
            return False
        params = self.request.sampling_params
        is_quiet = not params or params.stop or params.output_kind == RequestOutputKind.FINAL_ONLY
        return bool(is_quiet or self.begins_again or output.finish_reason is not None)


class UncheckedRequests(dict[str, Unchecked]):
    """Has the requests by their ids."""

    def admitted(self, request: Any, step: int) -> Unchecked:
        outputs = request.num_output_tokens
        own = self.setdefault(request.request_id, Unchecked(request, step, outputs, has_sent=bool(outputs)))
        own.step = step
        return own

    def take_checked(self, before_step: float, unannounced: Container[str]) -> list[Unchecked]:
        """One that begins again waits until nothing of its first try could be taken for the new request's.

        The workers and the connector have yet to hear of the end of those in `unannounced`.
        """
        checked = []
        for request_id, own in self.items():
            is_gone = own.free and not (own.request.num_in_flight_tokens or request_id in unannounced)
            if own.step < before_step and (is_gone or not own.begins_again):
                checked.append(own)
        for own in checked:
            del self[own.request.request_id]
        return checked

    def hold_outputs(self, by_client: ByClient, checked: list[Unchecked]) -> None:
        """Takes the outputs that must wait out of a step's, and puts in those of the checked requests."""
        released = {own.request.request_id: own for own in checked if own.outputs}

        def is_held(output: Any) -> bool:
            if own := self.get(output.request_id):
                own.has_sent |= not own.holds(output)
                return own.holds(output)
            return output.request_id in released

        for held in take_outputs(by_client, is_held):
            request_id = held.output.request_id
            (self.get(request_id) or released[request_id]).outputs.append(held)
        add_outputs(
            by_client,
            [
                held
                for own in released.values()
                if not (own.begins_again or own.has_failed)
                for held in own.outputs
            ],
        )
