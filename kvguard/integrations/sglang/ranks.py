"""Lets the ranks that share a batch take one decision. Each is a scheduler, and all must act alike."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

_START_TIMEOUT = timedelta(seconds=120)

Each = TypeVar("Each")


class Ranks:
    def __init__(self, scheduler: Any, has_pipeline: bool = False) -> None:
        groups = scheduler.attn_tp_cpu_group, scheduler.attn_cp_cpu_group
        self._groups = [each for each in groups if dist.get_world_size(each) > 1]
        self._members = dist.get_process_group_ranks(None if has_pipeline else scheduler.tp_cpu_group)

    def all_say(self, word: str, topic: str = "kvguard") -> bool:
        """Asks once, at the start. It uses no collective, since kvguard may be missing on another node."""
        if len(self._members) == 1:
            return True
        store, names = dist.distributed_c10d._get_default_store(), [f"{topic}/{r}" for r in self._members]
        store.set(f"{topic}/{dist.get_rank()}", word)
        is_alike = False
        with suppress(RuntimeError):
            store.wait(names, _START_TIMEOUT)
            is_alike = all(store.get(name).decode() == word for name in names)
        # The first answer holds for all, in case a rank came just as another stopped waiting.
        return store.compare_set(f"{names[0]}/alike", "", str(is_alike)).decode() == "True"

    def gather(self, own: list[Each]) -> list[Each]:
        """Returns all ranks' items in the same order. If there is none, it costs one small all-reduce."""
        for group in self._groups:
            dist.all_reduce(count := torch.tensor([len(own)]), group=group)
            if count.item():
                by_rank: list[Any] = [None] * dist.get_world_size(group)
                dist.all_gather_object(by_rank, own, group)
                own = [each for items in by_rank for each in items]
        return own

    def least(self, number: int) -> int:
        for group in self._groups:
            dist.all_reduce(own := torch.tensor([number]), dist.ReduceOp.MIN, group)
            number = int(own.item())
        return number

    @contextmanager
    def failing_together(self) -> Iterator[Callable[[], None]]:
        """Raises on every rank if its body raises on one.

        The body must call what it is given before its first collective. The ranks wait there for each other.
        """
        states: list[str] = []

        def begin() -> None:
            if not states:
                states.extend(self.gather(["ready"]))
            if "failed" in states:
                raise RuntimeError("it failed on another rank")

        try:
            yield begin
        except Exception as error:
            if "failed" not in states:
                self._end("failed", error)
            raise
        self._end("done", None)

    def _end(self, state: str, error: Exception | None) -> None:
        if {"failed", "done"} <= set(self.gather([state])):
            # The ranks' later collectives would be paired wrongly, and every request would get garbage.
            sys.exit(f"kvguard: the model failed on only some ranks, so they cannot go on: {error!r}")
