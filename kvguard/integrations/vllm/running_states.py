"""Picks the running requests whose recurrent state a step checks."""

from collections.abc import Mapping, Sequence

from kvguard.integrations.common.cache_spec import CacheGroup
from kvguard.integrations.common.request import Running, Seed
from kvguard.integrations.common.rounds import Rounds, round_bytes
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.vllm.tracked import TrackedRequest

_FEW_TOKENS = 8  # more than a convolution's kernel has


class RunningStates:
    def __init__(self, groups: Sequence[CacheGroup], settings: GuardSettings) -> None:
        size = sum(each.block_bytes for each in groups if each.holds == "state" and not each.not_covered)
        self._per_round = -(-int(round_bytes(settings.sweep_bytes_per_second)) // size) if size else 0
        self._has_state = bool(size)
        self._rounds = Rounds()

    def seeds(self, scheduled: Mapping[str, int], admitted: Sequence[TrackedRequest]) -> list[Seed]:
        """A load within the step brings its state only after vLLM has made the copies."""
        found = []
        for state in admitted:
            if state.started_at and not state.is_audit and (not state.load or state.load.is_async):
                sources = state.states(state.started_at)
                copies = state.states(state.started_at + scheduled[state.request_id])
                pairs = {group: (block, copies.get(group, block)) for group, block in sources.items()}
                if moved := {group: pair for group, pair in pairs.items() if pair[0] != pair[1]}:
                    found.append(Seed(state.request_id, moved))
        return found

    def plan(
        self,
        scheduled: Mapping[str, int],
        admitted: Sequence[TrackedRequest],
        tracked: Mapping[str, TrackedRequest],
    ) -> list[Running]:
        """Picks each that begins with a few tokens and, once a second, those that have waited longest."""
        if not self._has_state:
            return []
        chosen = [
            Running(each.request_id, each.states(count), count)
            for each in admitted
            if not each.started_at and (count := scheduled[each.request_id]) < _FEW_TOKENS
        ]
        if not scheduled or not self._rounds.begin():
            return chosen
        decoding = [tracked[each] for each in scheduled]
        decoding = [each for each in decoding if each.request.num_output_tokens and each.spoiled_from is None]
        for state in sorted(decoding, key=lambda each: each.scanned_at)[: self._per_round]:
            # While drafts are in flight, the state's place is known only if it is the same either way.
            blocks = state.states(state.request.num_computed_tokens + scheduled[state.request_id])
            if blocks == state.states(state.request.num_tokens):
                state.scanned_at = self._rounds.clock()
                chosen.append(Running(state.request_id, blocks))
        return chosen
