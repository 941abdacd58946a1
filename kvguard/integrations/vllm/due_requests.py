"""Finds the requests that may fill a block in a step, with no look at all the others."""

from kvguard.integrations.vllm.tracked import TrackedRequest


class DueRequests:
    """Counts the tokens of each step's longest request. No request can have advanced further than that."""

    def __init__(self) -> None:
        self._tokens = 0
        self._by_tokens: dict[int, dict[TrackedRequest, None]] = {}

    def add(self, state: TrackedRequest, after_tokens: int) -> None:
        """`take` returns it for the first step in which it may have been given so many more tokens."""
        if state.due_at:
            self.drop(state)
        state.due_at = due = self._tokens + (after_tokens if after_tokens > 0 else 1)
        if due not in self._by_tokens:
            self._by_tokens[due] = {}
        self._by_tokens[due][state] = None

    def drop(self, state: TrackedRequest) -> None:
        self._by_tokens.get(state.due_at, {}).pop(state, None)
        state.due_at = 0

    def take(self, step_tokens: int) -> list[TrackedRequest]:
        self._tokens += step_tokens
        reached = [self._tokens] if step_tokens == 1 else [n for n in self._by_tokens if n <= self._tokens]
        due = [state for tokens in reached for state in self._by_tokens.pop(tokens, ())]
        for state in due:
            state.due_at = 0
        return due
