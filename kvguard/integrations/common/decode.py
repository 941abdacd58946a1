"""Checks a request between its transfer or its load and its first use."""

from collections import Counter
from collections.abc import Callable, Sequence, Set
from concurrent.futures import Future
from functools import cached_property
from time import monotonic
from typing import Literal, NamedTuple, TypeVar

from kvguard.agents import Seal, Verdict
from kvguard.agents.checker import Checker
from kvguard.agents.execution import Check, Op
from kvguard.agents.fingerprint import OTHER_PROMPT, Content, Fingerprint, NamedKeys, lost_media_from
from kvguard.agents.recheck import Recheck
from kvguard.agents.reporter import Reporter
from kvguard.agents.shards import Mismatch, Shard
from kvguard.agents.verdict import Policy
from kvguard.agents.verify import VerifyCheck
from kvguard.check_types import CheckType, Reason
from kvguard.events.metrics import TRANSFERRED_BYTES
from kvguard.events.receipts import Source
from kvguard.integrations.common.block_checks import BlockChecks
from kvguard.integrations.common.controls import Controls
from kvguard.integrations.common.envelope import Envelope
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.pools import COVERAGES, WorkerPools
from kvguard.integrations.common.request import Decision, Request
from kvguard.integrations.common.scans import PoolScans
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.common.side_channel import SealClient
from kvguard.pool import RequestSlots

# A check of host memory takes its time from the model's cores anyway. To wait a little for it is cheaper
# than to hold its request for one more step, which on a CPU takes many times as long.
_HOST_WAIT_SECONDS = 0.01
_HIT_WITHOUT_MEDIA = Mismatch(
    "media",
    "the sender's request has an image or a sound that this one lacks, and its placeholders have hit blocks "
    "that were cached for others",
)

Answer = TypeVar("Answer")


class Transfer(NamedTuple):
    op: Op
    request: Request
    seals: Sequence[Seal]  # that an agent has made


class DecodeSide:
    """`WorkerGuard` says what each method is for. `decide` takes each check that is over."""

    def __init__(
        self,
        cache: WorkerPools,
        checker: Checker,
        fingerprint: Fingerprint,
        blocks: BlockChecks,
        scans: PoolScans,
        decisions: list[Decision],
        decide: Callable[[Op], None],
        settings: GuardSettings,
        boundary: ErrorBoundary,
    ) -> None:
        self._cache = cache
        self._checker = checker
        self._fingerprint = fingerprint
        self._blocks = blocks
        self._scans = scans
        self._decisions = decisions
        self._decide = decide
        self._boundary = boundary
        self._key_file = settings.key_file
        self.controls = settings.controls
        self._shards = [Shard(pool.layout) for pool in cache.pools]
        self._new_holds: list[Op] = []
        self.released = set[str]()
        # By request.
        self._requests: dict[str, Request | None] = {}  # None once dropped
        self._failed: set[str] = set()
        self.fetching: dict[str, tuple[Request, Future[Envelope], float]] = {}
        self._held: dict[str, list[Op]] = {}
        self._verified: dict[str, Transfer] = {}  # until its first use

    def expected(self, request: Request) -> None:
        self._requests[request.request_id] = request
        if (address := request.seal_address) and self.controls.enabled:
            self._boundary.attempt(None, lambda: self._seals.connect(address.endpoint))

    def load_errors(self, blocks: Set[int]) -> None:
        for request_id, request in self._requests.items():
            if request and not all(map(blocks.isdisjoint, request.tables)):
                self._failed.add(request_id)

    def dropped(self, request_id: str) -> None:
        self._verified.pop(request_id, None)
        if request_id in self._requests or request_id in self.fetching:
            self._requests[request_id] = None

    def received(self, request_id: str, failed: bool) -> bool:
        return bool(self._attempt(request_id, self._received, failed))

    def verify_now(self, requests: Sequence[Request]) -> None:
        with self._checker:
            for request in requests:
                self.expected(request)
                self.received(request.request_id, False)
        holds, self._new_holds = self._new_holds, []
        self._checker.finish(holds)
        self.released.clear()

    def loaded(self, request_id: str) -> Op | None:
        """Returns the check, for which the step's tokens must wait."""
        return self._attempt(request_id, self._loaded) or None

    def first_use(self, request_id: str, waited: bool) -> Op | None:
        """The forward pass may be reading the blocks, so nothing is zeroed. Only a change rejects them."""
        transfer = self.verified(request_id)
        self._verified.pop(request_id, None)
        if not (transfer and waited and self.controls.enabled):
            return None
        assert isinstance(transfer.op.check, VerifyCheck)
        earlier = transfer.op.verdict or transfer.op.check.verified
        check = Recheck(earlier, Policy(self.controls.actions.on_corrupt), zero=False)
        check.precedes_step = True
        return self._checker.add(check, request_id, self._decide)

    def verified(self, request_id: str) -> Transfer | None:
        """Returns a transfer that has been checked and is not corrupt, until its first use."""
        transfer = self._verified.get(request_id)
        return transfer if transfer and transfer.op.is_over and not transfer.op.is_corrupt else None

    def start_checks(self) -> None:
        """Starts the checks whose seals have come, and waits a little for those of host memory."""
        for request_id, (request, envelope, deadline) in list(self.fetching.items()):
            if envelope.done() or monotonic() >= deadline:
                del self.fetching[request_id]
                answered = request
                if envelope.done():
                    answered = request._replace(envelope=envelope.result(), is_envelope_clients=False)
                is_dropped = self._requests.pop(request_id, request) is None
                if is_dropped or not self._attempt(request_id, lambda _, own: self._hold(own), answered):
                    self.released.add(request_id)
        if holds := self._new_holds:
            self._new_holds = []
            if not self._cache.pools[0].is_async:
                self._checker.wait(holds, _HOST_WAIT_SECONDS)

    @cached_property
    def _seals(self) -> SealClient:
        return SealClient(self._key_file)

    def _attempt(self, request_id: str, step: Callable[..., Answer], *arguments: object) -> Answer | None:
        """Runs a step that answers with False if it starts no check. A failure leaves that unverified."""
        check = _check_type(self._requests.get(request_id))
        answer = self._boundary.attempt(check, step, request_id, *arguments)
        if answer is None and (decision := strictly(self.controls, request_id, Reason.INTERNAL_ERROR)):
            self._decisions.append(decision)
        return answer

    def _received(self, request_id: str, failed: bool) -> bool:
        if not (request := self._arrived(request_id, failed)):
            return False
        if request.seal_address and self.controls.enabled:
            self.fetching[request_id] = request, *self._seals.fetch(request.seal_address, request.token_ids)
            return True
        return self._hold(request)

    def _loaded(self, request_id: str) -> Op | Literal[False]:
        """Blocks that a forward pass has used are never zeroed, since another request may be reading them."""
        if not ((request := self._arrived(request_id, False)) and (slots := self._slots_to_check(request))):
            return False
        return self._checker.add(self._check(request, slots, zero=False), request_id, self._decide)

    def _arrived(self, request_id: str, failed: bool) -> Request | None:
        """Returns the request, if it is still wanted and its blocks have come."""
        failed |= request_id in self._failed
        self._failed.discard(request_id)
        if (request := self._requests.pop(request_id)) and failed:
            self._boundary.reporter.unverified(_check_type(request), Reason.TRANSFER_FAILED)
        return None if failed else request

    def _hold(self, request: Request) -> bool:
        if not (slots := self._slots_to_check(request)):
            return False
        check = self._check(request, slots, zero=True)
        if request.is_drill and isinstance(check, VerifyCheck) and check.seals and not check.is_unsigned:
            self._damage(request.request_id, slots[0])
        tail = self._boundary.attempt(None, self._scans.tail, slots)
        op = self._checker.hold(check, request.request_id, self._checked)
        ops = [op]
        if tail:
            tail.is_explained = lambda: op.is_corrupt
            ops.append(self._checker.hold(tail, request.request_id, self._release))
        self._held[request.request_id] = ops
        self._new_holds += ops
        if isinstance(check, VerifyCheck):  # a store's blocks get digests, and are rechecked as a prefix hit
            seals = () if check.is_unsigned else check.seals
            self._verified[request.request_id] = Transfer(op, request, seals)
        return True

    def _damage(self, request_id: str, slots: RequestSlots) -> None:
        """A block that has arrived whole belongs to no other request."""
        size = slots.pool.layout.block_size
        for start, stop in slots.spans[:1]:
            if (place := -(-start // size)) < stop // size:
                self._blocks.damage(request_id, "transfer", slots.pool, slots.blocks[place])

    def _checked(self, op: Op) -> None:
        self._release(op)
        self._decide(op)

    def _release(self, op: Op) -> None:
        request_id = op.check.request_id
        if all(held.is_over for held in self._held[request_id]):
            del self._held[request_id]
            self.released.add(request_id)

    def _slots_to_check(self, request: Request) -> list[RequestSlots]:
        reason = self.controls.skips(request.shared_draw)
        _count_transfer(request, self._cache, self._boundary.reporter, is_checked=not reason)
        if reason:
            self._boundary.reporter.unverified(_check_type(request), reason)
            source: Source = "store" if request.store else "transfer"
            self._blocks.outcomes.append((request.request_id, source, str(reason)))
            return []
        return self._cache.slots(request.tables, request.num_tokens, request.starts)

    def _check(self, request: Request, slots: list[RequestSlots], zero: bool) -> Check[Verdict]:
        """With no first token from the sender, the engine computes the prompt's last token again."""
        policy, heads, secret = self.controls.actions, self._cache.heads, self._fingerprint.secret
        if request.store:
            return self._blocks.loaded(request, slots, request.store, policy, zero)
        envelope, is_clients = request.envelope, request.is_envelope_clients
        seals, problem = envelope.open(heads)
        other_content = OTHER_PROMPT if envelope.of_other_prompt and not is_clients else None
        if (media_from := lost_media_from(seals, request.keys)) is not None:
            policy = policy.without_retry()
            self._decisions.append(Decision.lacks_media(request.request_id, media_from))
            if max(request.starts, default=0) > media_from:
                other_content = _HIT_WITHOUT_MEDIA
        return VerifyCheck(
            type=CheckType.VERIFY,
            shards=self._shards,
            slots=slots,
            seals=seals,
            policy=policy.without_retry() if request.is_last_try else policy,
            zero=zero,
            not_covered=self._cache.not_covered,
            bad_seal=problem,
            fingerprint=self._fingerprint,
            content=Content.checked(request.token_ids, NamedKeys(request.keys), request.num_tokens),
            sender_tokens=request.sender_tokens,
            lease_over=not problem and envelope.lease_over,
            is_whole_prompt=True,
            several_prompts=request.several_prompts,
            rewrites_last_token=not request.has_first_token,
            takes_first_token=request.has_first_token,
            may_doubt=request.may_doubt and media_from is None and bool(self._cache.audited),
            is_unsigned=bool(is_clients and secret) and not envelope.is_signed(heads, secret),
            other_content=other_content,
        )


def _count_transfer(request: Request, cache: WorkerPools, reporter: Reporter, is_checked: bool) -> None:
    sizes = cache.transferred_bytes(request.tables, request.starts, request.num_tokens)
    if not is_checked:
        sizes = Counter(not_covered=sizes.total())
    for coverage in COVERAGES:
        reporter.count(TRANSFERRED_BYTES, (coverage,), sizes[coverage])


def strictly(controls: Controls, request_id: str, reason: Reason) -> Decision | None:
    """Rejects a request whose check never ran, if the policy asks for that."""
    if not controls.enabled or (action := controls.actions.on_unverified) == "continue":
        return None
    return Decision.unverified(request_id, action, reason)


def _check_type(request: Request | None) -> CheckType:
    return CheckType.STORE_LOAD if request and request.store else CheckType.VERIFY
